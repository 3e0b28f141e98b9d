// What a rank that is closing a group tells its peers about the sends and receives in it.
#pragma once

#include "collectives/call.h"

namespace ringmend {

// One or more pending calls with this verb (kSend or kRecv), peer and tag.
struct PendingTransfer {
  // Whether one of them could match `call`, a send or a receive that `rank` makes.
  bool Matches(const Call& call, int rank) const {
    return verb != call.verb && tag == call.tag && (peer == rank || peer == kAnySource);
  }

  Verb verb = Verb::kSend;
  int peer = 0;
  int tag = 0;

  friend auto operator<=>(const PendingTransfer&, const PendingTransfer&) = default;
};

}  // namespace ringmend
