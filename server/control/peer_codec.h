// Converts between the protobuf messages of peer.proto and the structs that they stand for.
#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "ringmend/v1/peer.pb.h"
#include "server/control/messenger.h"
#include "server/control/prober.h"

namespace ringmend {

v1::WorkerId Pack(Identity identity);
v1::PeerInfo Pack(const PeerInfo& peer);
v1::Failure Pack(const absl::Status& status);
v1::Completed Pack(const CloseNotice& notice);
v1::ProbeRequest Pack(const Probe& probe);
v1::ProbeResponse Pack(const ProbeReply& reply);
v1::PeerMessage Pack(const PeerMessage& message);

// These trust nothing in their argument. Without `ranks`, a rank in the result may still be beyond
// the size of the job.
Identity Unpack(const v1::WorkerId& message);
absl::StatusOr<PeerInfo> Unpack(const v1::PeerInfo& message);
absl::Status Unpack(const v1::Failure& message);  // Never OK.
CloseNotice Unpack(const v1::Completed& message);
Probe Unpack(const v1::ProbeRequest& message);
ProbeReply Unpack(const v1::ProbeResponse& message);
std::optional<PeerMessage> Unpack(const v1::PeerMessage& message, size_t ranks);

// An empty message if `bytes` do not parse.
template <typename Proto>
Proto Parse(const std::string& bytes) {
  Proto message;
  if (!message.ParseFromString(bytes)) message.Clear();
  return message;
}

}  // namespace ringmend
