#include "server/control/membership_codec.h"

#include <memory>
#include <utility>

#include "ringmend/v1/membership.pb.h"
#include "server/control/peer_codec.h"

namespace ringmend {
namespace {

using Letter = v1::Letter;

template <typename Id>
uint64_t Number(Id id) {
  return static_cast<uint64_t>(id);
}

void Put(const Member& member, Letter::Member& out) {
  *out.mutable_id() = Pack(Identity{member.rank, member.incarnation});
  out.set_since(Number(member.since));
  out.set_card(member.card);
}

void Put(const View& view, Letter::View& out) {
  out.set_epoch(Number(view.epoch));
  for (const Member& member : view.members) Put(member, *out.add_members());
  out.set_cut(Number(view.cut));
  if (!view.failure.ok()) *out.mutable_failure() = Pack(view.failure);
  for (const Departure& departure : view.departures) {
    Letter::View::Departure& packed = *out.add_departures();
    Put(departure.member, *packed.mutable_member());
    packed.set_reason(departure.reason);
    packed.set_orderly(departure.orderly);
  }
  for (const auto& [low, high] : view.strained) {
    Letter::View::Pair& pair = *out.add_strained();
    pair.set_low(ToInt(low));
    pair.set_high(ToInt(high));
  }
}

void Put(const Report& report, Letter::Report& out) {
  out.set_settled(Number(report.settled));
  out.set_prepared(Number(report.prepared));
  if (!report.failure.ok()) *out.mutable_failure() = Pack(report.failure);
  for (const Member& learner : report.learners) Put(learner, *out.add_learners());
  if (report.leaving) out.set_leaving(*report.leaving);
  for (const Loss& loss : report.lost) {
    Letter::Report::Loss& packed = *out.add_lost();
    packed.set_rank(ToInt(loss.rank));
    packed.set_reason(loss.reason);
  }
  for (const Rank rank : report.unreachable) out.add_unreachable(ToInt(rank));
}

void Put(const Ballot& ballot, Letter::Ballot& out) {
  out.set_round(ballot.round);
  out.set_owner(ToInt(ballot.owner));
}

void Put(const Proposal& proposal, Letter::Proposal& out) {
  Put(proposal.ballot, *out.mutable_ballot());
  if (proposal.view) Put(*proposal.view, *out.mutable_view());
}

struct Writer {
  void operator()(const Report& body) const { Put(body, *out.mutable_report()); }
  void operator()(const Proposal& body) const { Put(body, *out.mutable_proposal()); }
  void operator()(const Message::Prepare& body) const { Put(body.ballot, *out.mutable_prepare()); }
  void operator()(const Message::Accepted& body) const {
    Put(body.ballot, *out.mutable_accepted());
  }
  void operator()(const Message::Nack& body) const { Put(body.ballot, *out.mutable_nack()); }
  void operator()(const Message::Confirmed& /*body*/) const { out.set_confirmed(true); }
  void operator()(const Message::Dismissed& /*body*/) const { out.set_dismissed(true); }
  void operator()(const Message::JoinRequest& body) const {
    out.set_join_request_ready(body.ready);
  }
  void operator()(const Message::Promise& body) const {
    Put(body.ballot, *out.mutable_promise()->mutable_ballot());
    Put(body.report, *out.mutable_promise()->mutable_report());
    Put(body.accepted, *out.mutable_promise()->mutable_accepted());
  }
  void operator()(const Message::Decided& body) const {
    Put(*body.view, *out.mutable_decided()->mutable_view());
    out.mutable_decided()->set_confirm(body.confirm);
  }
  void operator()(const Message::Goodbye& body) const {
    out.mutable_goodbye()->set_settled(Number(body.settled));
    out.mutable_goodbye()->set_reason(body.reason);
  }

  Letter& out;
};

// Reads on past a fault, and remembers it.
class Reader {
 public:
  explicit Reader(size_t ranks) : ranks_(ranks) {}

  std::optional<Message> Get(const Letter& in) {
    const Identity to = Unpack(in.to());
    Message message{Get(in.from()), {to.rank, to.incarnation}, Epoch{in.epoch()}, BodyOf(in)};
    return sound_ ? std::optional(std::move(message)) : std::nullopt;
  }

 private:
  Rank RankOf(int rank) {
    sound_ &= rank >= 0 && std::cmp_less(rank, ranks_);
    return Rank{rank};
  }

  Member Get(const Letter::Member& in) {
    const absl::StatusOr<PeerInfo> card = DecodePeerInfo(in.card());
    sound_ &= card.ok() && IdentityOf(*card) == Unpack(in.id());
    return {RankOf(in.id().rank()), Incarnation{in.id().incarnation()}, Epoch{in.since()},
            in.card()};
  }

  ViewPtr Get(const Letter::View& in) {
    View view{.epoch = Epoch{in.epoch()}, .cut = Sequence{in.cut()}};
    for (const Letter::Member& member : in.members()) {
      sound_ &= view.members.empty() || ToInt(view.members.back().rank) < member.id().rank();
      view.members.push_back(Get(member));
    }
    if (in.has_failure()) view.failure = Unpack(in.failure());
    for (const Letter::View::Departure& departure : in.departures()) {
      view.departures.push_back({Get(departure.member()), departure.reason(), departure.orderly()});
    }
    for (const Letter::View::Pair& pair : in.strained()) {
      view.strained.emplace_back(RankOf(pair.low()), RankOf(pair.high()));
    }
    return std::make_shared<const View>(std::move(view));
  }

  Report Get(const Letter::Report& in) {
    Report report{Sequence{in.settled()}, Sequence{in.prepared()}};
    if (in.has_failure()) report.failure = Unpack(in.failure());
    for (const Letter::Member& learner : in.learners()) report.learners.push_back(Get(learner));
    if (in.has_leaving()) report.leaving = in.leaving();
    for (const Letter::Report::Loss& loss : in.lost()) {
      report.lost.push_back({RankOf(loss.rank()), loss.reason()});
    }
    for (const int rank : in.unreachable()) report.unreachable.push_back(RankOf(rank));
    return report;
  }

  Ballot Get(const Letter::Ballot& in) { return {in.round(), RankOf(in.owner())}; }

  Proposal Get(const Letter::Proposal& in) {
    sound_ &= in.has_view() == (in.ballot().round() > 0);
    return {Get(in.ballot()), in.has_view() ? Get(in.view()) : nullptr};
  }

  Message::Body BodyOf(const Letter& in) {
    switch (in.body_case()) {
      case Letter::kReport:
        return Get(in.report());
      case Letter::kPrepare:
        return Message::Prepare{Get(in.prepare())};
      case Letter::kPromise:
        return Message::Promise{Get(in.promise().ballot()), Get(in.promise().report()),
                                Get(in.promise().accepted())};
      case Letter::kProposal:
        return Get(in.proposal());
      case Letter::kAccepted:
        return Message::Accepted{Get(in.accepted())};
      case Letter::kNack:
        return Message::Nack{Get(in.nack())};
      case Letter::kDecided:
        return Message::Decided{Get(in.decided().view()), in.decided().confirm()};
      case Letter::kConfirmed:
        return Message::Confirmed{};
      case Letter::kDismissed:
        return Message::Dismissed{};
      case Letter::kGoodbye:
        return Message::Goodbye{Sequence{in.goodbye().settled()}, in.goodbye().reason()};
      case Letter::kJoinRequestReady:
        return Message::JoinRequest{in.join_request_ready()};
      case Letter::BODY_NOT_SET:
        break;
    }
    sound_ = false;
    return {};
  }

  const size_t ranks_;
  bool sound_ = true;
};

}  // namespace

std::string EncodeLetter(const Message& message) {
  Letter letter;
  Put(message.from, *letter.mutable_from());
  *letter.mutable_to() = Pack(Identity{message.to.rank, message.to.incarnation});
  letter.set_epoch(Number(message.epoch));
  std::visit(Writer{letter}, message.body);
  return letter.SerializeAsString();
}

std::optional<Message> DecodeLetter(const std::string& bytes, size_t ranks) {
  Letter letter;
  return letter.ParseFromString(bytes) ? Reader(ranks).Get(letter) : std::nullopt;
}

}  // namespace ringmend
