#include "server/control/membership_driver.h"

#include "collectives/base/errors.h"
#include "collectives/base/interrupt.h"
#include "collectives/base/job_event.h"

namespace ringmend {
namespace {

constexpr Epoch kFirstEpoch{1};

Member MemberOf(const PeerInfo& peer) {
  return {peer.rank, peer.incarnation, kFirstEpoch, EncodePeerInfo(peer)};
}

// A learner knows only whom to ask. Its view has epoch zero, so that any real view supersedes it.
ViewPtr FirstView(const PeerInfo& self, const PeerTable& peers) {
  View view;
  for (const PeerInfo& peer : *peers) view.members.push_back(MemberOf(peer));
  if (view.Has(MemberOf(self))) view.epoch = kFirstEpoch;
  return std::make_shared<const View>(std::move(view));
}

int TicksPerTimeout(const Settings& settings) {
  const absl::Duration timeout = absl::Ceil(settings.failure_timeout, settings.probe_interval);
  return static_cast<int>(std::clamp<int64_t>(timeout / settings.probe_interval, 2, 1 << 20));
}

}  // namespace

// Decoding cannot fail: membership_codec.cc has checked every member that came from a peer.
PeerInfo PeerInfoOf(const Member& member) {
  return DecodePeerInfo(member.info).value_or(PeerInfo{member.rank});
}

PeerTable PeersOf(const View& view) {
  std::vector<PeerInfo> peers;
  for (const Member& member : view.members) peers.push_back(PeerInfoOf(member));
  return std::make_shared<const std::vector<PeerInfo>>(std::move(peers));
}

Members MembersOf(const View& view) {
  std::vector<int> ranks;
  for (const Member& member : view.members) ranks.push_back(ToInt(member.rank));
  return Members(std::move(ranks));
}

MembershipDriver::MembershipDriver(const Settings& settings, Prober& prober, Messenger& messenger,
                                   const PeerInfo& self, const PeerTable& peers,
                                   std::function<void()> wake)
    : settings_(settings),
      prober_(prober),
      messenger_(messenger),
      wake_(std::move(wake)),
      membership_(MemberOf(self), FirstView(self, peers), TicksPerTimeout(settings)) {}

void MembershipDriver::OnMessage(const MembershipMessage& message) {
  // A view change waits for each member that this worker has not itself declared lost, so check
  // at once on those that another member reports.
  const auto* promise = std::get_if<MembershipMessage::Promise>(&message.body);
  if (const auto* report =
          promise != nullptr ? &promise->report : std::get_if<Report>(&message.body)) {
    for (const Loss& loss : report->lost) prober_.Suspect(loss.rank);
    for (const Rank rank : report->unreachable) prober_.Suspect(rank);
  }
  Use([&](Membership& membership) { membership.Receive(message); });
  wake_();
}

void MembershipDriver::OnLost(const Loss& loss) {
  Use([&](Membership& membership) {
    const ViewPtr view = membership.view();
    if (const Member* member = view->Find(loss.rank)) membership.OnLost(*member, loss.reason);
  });
  wake_();
}

void MembershipDriver::OnTick() {
  const bool unchanged = Use([](Membership& membership) {
    const bool was_active = membership.ActiveEpoch().has_value();
    membership.Tick();
    return was_active && membership.ActiveEpoch().has_value();
  });
  if (!unchanged) wake_();
}

void MembershipDriver::Leave(const LeaveRequest& request) {
  Use([&](Membership& membership) { membership.Leave(request); });
  wake_();
}

void MembershipDriver::AwaitExit() {
  const auto ready = [this]()
                         ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return membership_.MayExit(); };
  do {
    const MutexLock lock(mutex_);
    if (may_exit_.wait_for(mutex_, absl::ToChronoNanoseconds(kInterruptInterval), ready)) return;
  } while (!InterruptRequested());
}

void MembershipDriver::AbortWhenOver(Epoch epoch, std::shared_ptr<Waiter> waiter) {
  const MutexLock lock(mutex_);
  waiter_epoch_ = epoch;
  waiter_ = std::move(waiter);
  AfterEvent();
}

ViewPtr MembershipDriver::view() {
  const MutexLock lock(mutex_);
  return membership_.view();
}

absl::Status MembershipDriver::eviction() {
  const MutexLock lock(mutex_);
  return eviction_;
}

void MembershipDriver::AfterEvent() {
  if (waiter_ && membership_.ActiveEpoch() != waiter_epoch_) {
    std::exchange(waiter_, nullptr)->Abort(absl::AbortedError("the epoch is over"));
  }
  for (const MembershipMessage& message : membership_.TakeMessages()) {
    messenger_.PostOnce(PeerInfoOf(message.to), message);
  }
  for (const ViewPtr& view : membership_.TakeDecisions()) {
    // A worker that is leaving keeps probing the old members, whose confirmation it waits for.
    if (!view->Has(membership_.self())) continue;
    prober_.SetMembers(PeersOf(*view));
    LogLosses(*view);
    SendBlame(view->failure);  // A late rank has no call that would report it.
  }
  if (membership_.out() && !membership_.leaving() && eviction_.ok()) {
    const int rank = settings_.rank;
    eviction_ = absl::AbortedError(absl::StrCat(NameWorker(settings_, rank, settings_.peers[rank]),
                                                " is out of the job: ", *membership_.out()));
    Log(rank, eviction_.message());
    SendJobEvent({JobEvent::Kind::kEvicted, {rank}, 0, std::string(eviction_.message())});
  }
  if (membership_.MayExit()) may_exit_.notify_all();
}

void MembershipDriver::LogLosses(const View& view) const {
  for (const Departure& departure : view.departures) {
    if (departure.exit == Exit::kFinished) continue;
    const int rank = ToInt(departure.member.rank);
    const std::string name = NameWorker(settings_, rank, PeerInfoOf(departure.member).address);
    Log(settings_.rank, absl::StrCat("lost ", name, ": ", departure.reason));
    SendJobEvent({JobEvent::Kind::kBlamed, {rank}});
  }
}

}  // namespace ringmend
