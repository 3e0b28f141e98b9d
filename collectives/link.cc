#include "collectives/link.h"

#include <cstring>

namespace ringmend {

size_t Link::Read(MutableBytes out) {
  size_t done = 0;
  while (done < out.size()) {
    const Bytes view = Peek(out.size() - done);
    if (view.empty()) break;
    std::memcpy(out.data() + done, view.data(), view.size());
    if (!Consume(view.size())) break;
    done += view.size();
  }
  return done;
}

}  // namespace ringmend
