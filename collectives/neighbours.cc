#include "collectives/neighbours.h"

namespace ringmend {

absl::Status Neighbours::Open(size_t index) {
  absl::StatusOr<std::unique_ptr<Link>> link = open_(members_[index]);
  if (!link.ok()) return link.status();
  links_[index] = *std::move(link);
  opened_.push_back({members_[index], links_[index].get()});
  return absl::OkStatus();
}

absl::Status Neighbours::Flush(Pump& pump) {
  return pump.Run([&] {
    bool done = true;
    for (const Peer& peer : opened_) done &= pump.Flush(peer);
    return done;
  });
}

void Neighbours::Revoke() {
  for (const Peer& peer : opened_) peer.link->Revoke();
}

}  // namespace ringmend
