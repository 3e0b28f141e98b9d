// Converts the membership protocol's messages to and from protobuf.
#pragma once

#include <cstddef>
#include <optional>

#include "health/membership/view.h"
#include "ringmend/v1/membership.pb.h"

namespace ringmend {

// A coordinator sends one view to every member, so the last one that a thread encoded is kept.
std::shared_ptr<const std::string> EncodeView(const ViewPtr& view);

v1::MembershipMessage Pack(const MembershipMessage& message);

// Nothing if the message is malformed. In the result, every member has a rank below `ranks` and a
// PeerInfo that decodes, and every view lists its members in rank order.
std::optional<MembershipMessage> Unpack(const v1::MembershipMessage& message, size_t ranks);

}  // namespace ringmend
