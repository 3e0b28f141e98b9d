#include "server/control/peer_codec.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "collectives/base/errors.h"
#include "server/config/address.h"

namespace ringmend {

v1::WorkerId Pack(Identity identity) {
  v1::WorkerId message;
  message.set_rank(ToInt(identity.rank));
  message.set_incarnation(static_cast<uint64_t>(identity.incarnation));
  return message;
}

Identity Unpack(const v1::WorkerId& message) {
  return {Rank{message.rank()}, Incarnation{message.incarnation()}};
}

v1::PeerInfo Pack(const PeerInfo& card) {
  v1::PeerInfo message;
  *message.mutable_id() = Pack(IdentityOf(card));
  message.set_address(card.address);
  message.set_host(card.host);
  message.set_shm_socket(card.shm_socket);
  message.set_tcp_port(card.tcp_port);
  message.set_secret(card.secret.data(), card.secret.size());
  return message;
}

absl::StatusOr<PeerInfo> Unpack(const v1::PeerInfo& message) {
  const Identity id = Unpack(message.id());
  PeerInfo card{id.rank, id.incarnation, message.address(), message.host(), message.shm_socket()};
  if (ToInt(id.rank) < 0 || std::cmp_greater_equal(ToInt(id.rank), kMaxPeers) ||
      !ParseAddress(card.address).ok() || message.secret().size() != card.secret.size() ||
      message.tcp_port() > std::numeric_limits<uint16_t>::max()) {
    return absl::InvalidArgumentError("a worker's card is malformed");
  }
  card.tcp_port = static_cast<int>(message.tcp_port());
  std::copy(message.secret().begin(), message.secret().end(), card.secret.begin());
  return card;
}

std::string EncodePeerInfo(const PeerInfo& card) { return Pack(card).SerializeAsString(); }

absl::StatusOr<PeerInfo> DecodePeerInfo(const std::string& bytes) {
  v1::PeerInfo message;
  if (!message.ParseFromString(bytes)) message.Clear();
  return Unpack(message);
}

v1::Failure Pack(const absl::Status& status) {
  v1::Failure message;
  message.set_code(static_cast<int>(status.code()));
  message.set_message(std::string(status.message()));
  for (const int rank : LostRanks(status)) message.add_blamed(rank);
  return message;
}

absl::Status Unpack(const v1::Failure& message) {
  const auto code = static_cast<absl::StatusCode>(message.code());
  const bool is_known = code > absl::StatusCode::kOk && code <= absl::StatusCode::kUnauthenticated;
  return Blaming({is_known ? code : absl::StatusCode::kUnknown, message.message()},
                 {message.blamed().begin(), message.blamed().end()});
}

v1::Completed Pack(const Finish& finish) {
  v1::Completed message;
  for (const auto& [group, call] : finish.completed) {
    (*message.mutable_calls_by_group())[static_cast<uint64_t>(group)] = static_cast<uint64_t>(call);
  }
  return message;
}

Finish Unpack(const v1::Completed& message) {
  Finish finish;
  for (const auto& entry : message.calls_by_group()) {
    finish.completed[GroupId{entry.first}] = Sequence{entry.second};
  }
  return finish;
}

v1::ProbeRequest Pack(const Probe& probe) {
  v1::ProbeRequest message;
  *message.mutable_from() = Pack(probe.from);
  *message.mutable_to() = Pack(probe.to);
  for (const Notice& notice : probe.news) {
    v1::ProbeRequest::Notice& packed = *message.add_news();
    packed.set_kind(static_cast<uint32_t>(notice.kind));
    *packed.mutable_subject() = Pack(notice.subject);
    packed.set_number(notice.number);
    packed.set_body(notice.body);
  }
  for (const Identity& doubt : probe.doubts) *message.add_doubts() = Pack(doubt);
  return message;
}

Probe Unpack(const v1::ProbeRequest& message) {
  Probe probe{Unpack(message.from()), Unpack(message.to())};
  for (const v1::ProbeRequest::Notice& notice : message.news()) {
    if (notice.kind() > static_cast<uint32_t>(Notice::Kind::kFailed)) continue;
    probe.news.push_back({static_cast<Notice::Kind>(notice.kind()), Unpack(notice.subject()),
                          notice.number(), notice.body()});
  }
  for (const v1::WorkerId& doubt : message.doubts()) probe.doubts.push_back(Unpack(doubt));
  return probe;
}

v1::ProbeResponse Pack(const Answer& answer) {
  v1::ProbeResponse message;
  for (const Sighting& sighting : answer.sightings) {
    v1::ProbeResponse::Sighting& packed = *message.add_sightings();
    *packed.mutable_of() = Pack(sighting.of);
    packed.set_age_nanos(absl::ToInt64Nanoseconds(sighting.age));
  }
  message.set_leaving(answer.leaving);
  message.set_dismissal(answer.dismissal);
  return message;
}

Answer Unpack(const v1::ProbeResponse& message) {
  Answer answer{.leaving = message.leaving(), .dismissal = message.dismissal()};
  for (const v1::ProbeResponse::Sighting& sighting : message.sightings()) {
    answer.sightings.push_back({Unpack(sighting.of()), absl::Nanoseconds(sighting.age_nanos())});
  }
  return answer;
}

}  // namespace ringmend
