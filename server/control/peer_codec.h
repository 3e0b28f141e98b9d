// Between the peer protocol's messages and the structs that they stand for.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "health/detector/probe.h"
#include "ringmend/v1/peer.pb.h"
#include "server/control/control.h"

namespace ringmend {

inline Identity IdentityOf(const PeerInfo& card) { return {card.rank, card.incarnation}; }

v1::WorkerId Pack(Identity identity);
v1::PeerInfo Pack(const PeerInfo& card);
v1::Failure Pack(const absl::Status& status);
v1::Completed Pack(const Finish& finish);
v1::ProbeRequest Pack(const Probe& probe);
v1::ProbeResponse Pack(const Answer& answer);

// These trust nothing in their argument. A rank that comes out may still be beyond this job's.
Identity Unpack(const v1::WorkerId& message);
absl::StatusOr<PeerInfo> Unpack(const v1::PeerInfo& message);
absl::Status Unpack(const v1::Failure& message);  // Never OK.
Finish Unpack(const v1::Completed& message);
Probe Unpack(const v1::ProbeRequest& message);
Answer Unpack(const v1::ProbeResponse& message);

}  // namespace ringmend
