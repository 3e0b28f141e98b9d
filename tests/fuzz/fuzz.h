// What the fuzz targets share.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdlib>

#include "collectives/link.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size);

namespace ringmend::test {

inline void Require(bool holds) {
  if (!holds) std::abort();
}

// The fuzzer's bytes, used up from the front.
class Input {
 public:
  Input(const uint8_t* data, size_t size) : rest_(std::as_bytes(std::span(data, size))) {}

  bool empty() const { return rest_.empty(); }
  Bytes Take(size_t most = SIZE_MAX) {
    const Bytes front = rest_.first(std::min(most, rest_.size()));
    rest_ = rest_.subspan(front.size());
    return front;
  }
  // Zero once there are no more.
  size_t Byte() { return empty() ? 0 : std::to_integer<size_t>(Take(1)[0]); }

 private:
  Bytes rest_;
};

}  // namespace ringmend::test
