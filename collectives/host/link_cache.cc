#include "collectives/host/link_cache.h"

namespace ringmend {

absl::Status LinkCache::Open(size_t index) {
  absl::StatusOr<std::unique_ptr<Link>> link = open_(members_[index]);
  if (!link.ok()) return link.status();
  links_[index] = *std::move(link);
  opened_.push_back({members_[index], links_[index].get()});
  return absl::OkStatus();
}

absl::Status LinkCache::Flush(ProgressEngine& engine) {
  return engine.Run([&] {
    bool done = true;
    for (const Peer& peer : opened_) done &= engine.Flush(peer);
    return done;
  });
}

void LinkCache::Revoke() {
  for (const Peer& peer : opened_) peer.link->Revoke();
}

}  // namespace ringmend
