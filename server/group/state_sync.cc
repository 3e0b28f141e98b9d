#include "server/group/state_sync.h"

#include "server/group/state_transfer.h"

namespace ringmend {
namespace {

constexpr std::array<std::byte, 1> kHasLearners{};

absl::Status Stalled(int peer) { return LinkFailure(peer, "the state has stopped moving"); }

}  // namespace

// The signature exchange tells all members whether the donor has learners. Without any, no tensor
// is touched.
absl::Status StateSync::Run(PendingCall& pending, const Call& call, uint64_t number, Pager* pager,
                            HostCommunicator& host, const Waiter& epoch_waiter) {
  const View& view = *pending.step().view;
  const std::vector<Member> learners =
      membership_.Use([](Membership& machine) { return machine.LearnersToServe(); });
  RINGMEND_TRY(host.ExchangeSignatures(call, number, learners.empty() ? Bytes() : kHasLearners));
  if (host.PayloadOf(&view.Donor() - view.members.data()).empty()) return absl::OkStatus();

  if (!learners.empty()) RINGMEND_TRY(state_.Take(call, pager));
  std::vector<Member> served;
  for (const Member& learner : learners) {
    const absl::Status sent = SendState(call, view.epoch, learner, epoch_waiter);
    if (sent.ok()) {
      served.push_back(learner);
      continue;
    }
    if (!PeerOfLinkFailure(sent)) return sent;
    membership_.Use([&](Membership& machine) { machine.DropLearner(learner); });
    Log(settings_.rank, absl::StrCat("the replacement for rank ", ToInt(learner.rank),
                                     " did not take the state: ", sent.message()));
  }
  pending.SetLearners(std::move(served));
  return absl::OkStatus();
}

absl::Status StateSync::SendState(const Call& call, Epoch epoch, const Member& learner,
                                  const Waiter& epoch_waiter) {
  const int rank = ToInt(learner.rank);
  Waiter waiter([&](absl::Duration waited) {
    RINGMEND_TRY(epoch_waiter.status());
    return waited < settings_.failure_timeout ? absl::OkStatus() : Stalled(rank);
  });
  RINGMEND_ASSIGN(const auto link,
                  connections_.Dial(PeerInfoOf(learner), kStateHandoffChannel, waiter));
  return StateHandoff({rank, link.get()}, waiter).Send(epoch, call, state_.bytes());
}

void StateSync::BeginWaiting(const Call& call) {
  timeout_ = CallTimeout(settings_, call);
  waited_ = {};
}

absl::Status StateSync::AwaitState(const Call& call, Waiter& waiter) {
  waited_.Advance(Uptime(), absl::ZeroDuration());  // Time spent receiving does not count.
  int donor = 0;
  RINGMEND_ASSIGN(const auto link, connections_.Accept(kStateHandoffChannel, waiter, donor));
  if (link) {
    const absl::Status status = ReceiveState(call, {donor, link.get()}, waiter);
    return PeerOfLinkFailure(status) ? absl::OkStatus() : status;
  }
  waited_.Advance(Uptime(), settings_.failure_timeout);
  return timeout_.Check(waited_.elapsed(), [this] {
    const Members members = MembersOf(*membership_.view());
    return LateRanks{{members.begin(), members.end()}};
  });
}

absl::Status StateSync::ReceiveState(const Call& call, Peer donor, const Waiter& group_waiter) {
  Epoch epoch{UINT64_MAX};
  Waiter waiter([&](absl::Duration waited) {
    RINGMEND_TRY(group_waiter.status());
    const bool stalled = membership_.view()->epoch > epoch || waited > settings_.failure_timeout;
    return stalled ? Stalled(donor.rank) : absl::OkStatus();
  });
  const auto allowed = [&](bool (Learner::*event)(Epoch)) {
    return membership_.Use([&](Membership& machine) {
      return machine.learner() != nullptr && (machine.learner()->*event)(epoch);
    });
  };
  StateHandoff handoff(donor, waiter);
  RINGMEND_TRY(handoff.ReceiveManifest(call, epoch));
  if (!allowed(&Learner::BeginTransfer)) return absl::OkStatus();
  RINGMEND_TRY(state_.Fit(call));
  RINGMEND_TRY(handoff.ReceiveState(state_.bytes()));
  return allowed(&Learner::FinishHandoff) ? handoff.Confirm() : absl::OkStatus();
}

}  // namespace ringmend
