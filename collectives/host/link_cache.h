// The links from one member of a group to the others, each opened when it is first needed.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "collectives/host/progress_engine.h"
#include "collectives/link.h"
#include "ringmend/outcome.h"

namespace ringmend {

// Opens the link to `rank`, which opens its own end at the same point in the call. It may block.
using LinkOpener = std::function<absl::StatusOr<std::unique_ptr<Link>>(int rank)>;

class LinkCache {
 public:
  LinkCache(Members members, LinkOpener open)
      : members_(std::move(members)), open_(std::move(open)), links_(members_.size()) {}

  absl::Status Get(size_t index, Peer& peer) {
    if (!links_[index]) {
      RINGMEND_ASSIGN(links_[index], open_(members_[index]));
      opened_.push_back({members_[index], links_[index].get()});
    }
    peer = {members_[index], links_[index].get()};
    return absl::OkStatus();
  }

  // Waits until no link refers to lent memory (see Link::Lend).
  absl::Status Flush(ProgressEngine& engine) {
    return engine.Run([&] {
      bool done = true;
      for (const Peer& peer : opened_) done &= engine.Flush(peer);
      return done;
    });
  }

  void Revoke() {
    for (const Peer& peer : opened_) peer.link->Revoke();
  }

 private:
  const Members members_;
  const LinkOpener open_;
  std::vector<std::unique_ptr<Link>> links_;  // By position.
  std::vector<Peer> opened_;
};

}  // namespace ringmend
