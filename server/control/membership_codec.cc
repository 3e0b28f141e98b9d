#include "server/control/membership_codec.h"

#include "server/control/peer_codec.h"

namespace ringmend {
namespace {

using Proto = v1::MembershipMessage;

template <typename Id>
uint64_t Number(Id id) {
  return static_cast<uint64_t>(id);
}

void Put(const Member& member, Proto::Member& out) {
  *out.mutable_id() = Pack(Identity{member.rank, member.incarnation});
  out.set_since(Number(member.since));
  out.set_info(member.info);
}

void Put(const View& view, Proto::View& out) {
  out.set_epoch(Number(view.epoch));
  for (const Member& member : view.members) Put(member, *out.add_members());
  out.set_cut(Number(view.cut));
  if (!view.failure.ok()) *out.mutable_failure() = Pack(view.failure);
  for (const Departure& departure : view.departures) {
    Proto::View::Departure& packed = *out.add_departures();
    Put(departure.member, *packed.mutable_member());
    packed.set_reason(departure.reason);
    packed.set_exit(Number(departure.exit));
  }
  for (const auto& [low, high] : view.unreachable_pairs) {
    Proto::View::Pair& pair = *out.add_unreachable_pairs();
    pair.set_low(ToInt(low));
    pair.set_high(ToInt(high));
  }
}

void Put(const Report& report, Proto::Report& out) {
  out.set_settled(Number(report.settled));
  out.set_prepared(Number(report.prepared));
  out.set_evicts_late(report.evicts_late);
  if (!report.failure.ok()) *out.mutable_failure() = Pack(report.failure);
  for (const Member& learner : report.learners) Put(learner, *out.add_learners());
  if (report.leaving) {
    out.set_leaving(report.leaving->reason);
    out.set_finished(report.leaving->exit == Exit::kFinished);
  }
  for (const Loss& loss : report.lost) {
    Proto::Report::Loss& packed = *out.add_lost();
    packed.set_rank(ToInt(loss.rank));
    packed.set_reason(loss.reason);
  }
  for (const Rank rank : report.unreachable) out.add_unreachable(ToInt(rank));
}

void Put(const Ballot& ballot, Proto::Ballot& out) {
  out.set_round(ballot.round);
  out.set_owner(ToInt(ballot.owner));
}

void Put(const Proposal& proposal, Proto::Proposal& out) {
  Put(proposal.ballot, *out.mutable_ballot());
  if (proposal.view) Put(*proposal.view, *out.mutable_view());
}

struct Writer {
  void operator()(const Report& body) const { Put(body, *out.mutable_report()); }
  void operator()(const Proposal& body) const { Put(body, *out.mutable_proposal()); }
  void operator()(const MembershipMessage::Prepare& body) const {
    Put(body.ballot, *out.mutable_prepare());
  }
  void operator()(const MembershipMessage::Accepted& body) const {
    Put(body.ballot, *out.mutable_accepted());
  }
  void operator()(const MembershipMessage::Nack& body) const {
    Put(body.ballot, *out.mutable_nack());
  }
  void operator()(const MembershipMessage::Confirmed& /*body*/) const { out.set_confirmed(true); }
  void operator()(const MembershipMessage::Released& /*body*/) const { out.set_released(true); }
  void operator()(const MembershipMessage::JoinRequest& body) const {
    out.set_join_request_ready(body.ready);
  }
  void operator()(const MembershipMessage::Promise& body) const {
    Put(body.ballot, *out.mutable_promise()->mutable_ballot());
    Put(body.report, *out.mutable_promise()->mutable_report());
    Put(body.accepted, *out.mutable_promise()->mutable_accepted());
  }
  void operator()(const MembershipMessage::Decided& body) const {
    Put(*body.view, *out.mutable_decided()->mutable_view());
    out.mutable_decided()->set_confirm(body.confirm);
  }
  void operator()(const MembershipMessage::Goodbye& body) const {
    out.mutable_goodbye()->set_settled(Number(body.settled));
    out.mutable_goodbye()->set_reason(body.reason);
  }

  Proto& out;
};

// Keeps reading after an invalid field, and returns nothing at the end.
class Reader {
 public:
  explicit Reader(size_t ranks) : ranks_(ranks) {}

  std::optional<MembershipMessage> Get(const Proto& in) {
    const Identity to = Unpack(in.to());
    MembershipMessage message{
        Get(in.from()), {to.rank, to.incarnation}, Epoch{in.epoch()}, BodyOf(in)};
    return valid_ ? std::optional(std::move(message)) : std::nullopt;
  }

 private:
  Rank RankOf(int rank) {
    valid_ &= rank >= 0 && std::cmp_less(rank, ranks_);
    return Rank{rank};
  }

  Member Get(const Proto::Member& in) {
    const absl::StatusOr<PeerInfo> info = DecodePeerInfo(in.info());
    valid_ &= info.ok() && info->identity() == Unpack(in.id());
    return {RankOf(in.id().rank()), Incarnation{in.id().incarnation()}, Epoch{in.since()},
            in.info()};
  }

  ViewPtr Get(const Proto::View& in) {
    View view{.epoch = Epoch{in.epoch()}, .cut = Sequence{in.cut()}};
    for (const Proto::Member& member : in.members()) {
      valid_ &= view.members.empty() || ToInt(view.members.back().rank) < member.id().rank();
      view.members.push_back(Get(member));
    }
    if (in.has_failure()) view.failure = Unpack(in.failure());
    for (const Proto::View::Departure& departure : in.departures()) {
      valid_ &= departure.exit() <= Number(Exit::kFinished);
      view.departures.push_back(
          {Get(departure.member()), departure.reason(), static_cast<Exit>(departure.exit())});
    }
    for (const Proto::View::Pair& pair : in.unreachable_pairs()) {
      view.unreachable_pairs.emplace_back(RankOf(pair.low()), RankOf(pair.high()));
    }
    return std::make_shared<const View>(std::move(view));
  }

  Report Get(const Proto::Report& in) {
    Report report{Sequence{in.settled()}, Sequence{in.prepared()}};
    report.evicts_late = in.evicts_late();
    if (in.has_failure()) report.failure = Unpack(in.failure());
    for (const Proto::Member& learner : in.learners()) report.learners.push_back(Get(learner));
    if (in.has_leaving())
      report.leaving = {in.finished() ? Exit::kFinished : Exit::kAborted, in.leaving()};
    for (const Proto::Report::Loss& loss : in.lost()) {
      report.lost.push_back({RankOf(loss.rank()), loss.reason()});
    }
    for (const int rank : in.unreachable()) report.unreachable.push_back(RankOf(rank));
    return report;
  }

  Ballot Get(const Proto::Ballot& in) { return {in.round(), RankOf(in.owner())}; }

  Proposal Get(const Proto::Proposal& in) {
    valid_ &= in.has_view() == (in.ballot().round() > 0);
    return {Get(in.ballot()), in.has_view() ? Get(in.view()) : nullptr};
  }

  MembershipMessage::Body BodyOf(const Proto& in) {
    switch (in.body_case()) {
      case Proto::kReport:
        return Get(in.report());
      case Proto::kPrepare:
        return MembershipMessage::Prepare{Get(in.prepare())};
      case Proto::kPromise:
        return MembershipMessage::Promise{Get(in.promise().ballot()), Get(in.promise().report()),
                                          Get(in.promise().accepted())};
      case Proto::kProposal:
        return Get(in.proposal());
      case Proto::kAccepted:
        return MembershipMessage::Accepted{Get(in.accepted())};
      case Proto::kNack:
        return MembershipMessage::Nack{Get(in.nack())};
      case Proto::kDecided:
        return MembershipMessage::Decided{Get(in.decided().view()), in.decided().confirm()};
      case Proto::kConfirmed:
        return MembershipMessage::Confirmed{};
      case Proto::kReleased:
        return MembershipMessage::Released{};
      case Proto::kGoodbye:
        return MembershipMessage::Goodbye{Sequence{in.goodbye().settled()}, in.goodbye().reason()};
      case Proto::kJoinRequestReady:
        return MembershipMessage::JoinRequest{in.join_request_ready()};
      case Proto::BODY_NOT_SET:
        break;
    }
    valid_ = false;
    return {};
  }

  const size_t ranks_;
  bool valid_ = true;
};

}  // namespace

v1::MembershipMessage Pack(const MembershipMessage& message) {
  Proto packed;
  Put(message.from, *packed.mutable_from());
  *packed.mutable_to() = Pack(Identity{message.to.rank, message.to.incarnation});
  packed.set_epoch(Number(message.epoch));
  std::visit(Writer{packed}, message.body);
  return packed;
}

std::optional<MembershipMessage> Unpack(const v1::MembershipMessage& message, size_t ranks) {
  return Reader(ranks).Get(message);
}

}  // namespace ringmend
