#include "server/control/membership_driver.h"

#include <pthread.h>

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "collectives/base/errors.h"
#include "collectives/base/interrupt.h"
#include "server/control/membership_codec.h"

namespace ringmend {
namespace {

constexpr Epoch kFounding{1};

Member MemberOf(const PeerInfo& card) {
  return {card.rank, card.incarnation, kFounding, EncodePeerInfo(card)};
}

// A replacement knows only whom to ask, so its view is one that any real view supersedes.
ViewPtr FirstView(const PeerInfo& self, const std::vector<PeerInfo>& table) {
  View view;
  for (const PeerInfo& card : table) view.members.push_back(MemberOf(card));
  std::ranges::sort(view.members, {}, &Member::rank);
  if (view.Has(MemberOf(self))) view.epoch = kFounding;
  return std::make_shared<const View>(std::move(view));
}

int TicksPerTimeout(const Settings& settings) {
  const absl::Duration timeout = absl::Ceil(settings.failure_timeout, settings.probe_interval);
  return static_cast<int>(std::clamp<int64_t>(timeout / settings.probe_interval, 2, 1 << 20));
}

const Report* ReportIn(const Message& message) {
  const auto* promise = std::get_if<Message::Promise>(&message.body);
  return promise != nullptr ? &promise->report : std::get_if<Report>(&message.body);
}

}  // namespace

// Every card in a view has been decoded once already.
PeerInfo PeerInfoOf(const Member& member) {
  return DecodePeerInfo(member.card).value_or(PeerInfo{member.rank});
}

std::vector<PeerInfo> PeersOf(const View& view) {
  std::vector<PeerInfo> cards;
  for (const Member& member : view.members) cards.push_back(PeerInfoOf(member));
  return cards;
}

Members MembersOf(const View& view) {
  std::vector<int> ranks;
  for (const Member& member : view.members) ranks.push_back(ToInt(member.rank));
  return Members(std::move(ranks));
}

MembershipDriver::MembershipDriver(const Settings& settings, Control& control, const PeerInfo& self,
                                   const std::vector<PeerInfo>& table, Waiter& bell)
    : settings_(settings),
      control_(control),
      bell_(bell),
      machine_(MemberOf(self), FirstView(self, table), TicksPerTimeout(settings)),
      ticker_([this] { RunTicks(); }) {}

void MembershipDriver::OnLetter(const std::string& letter) {
  const std::optional<Message> message = DecodeLetter(letter, settings_.peers.size());
  if (!message) return;
  Use([&](Membership& machine) {
    // A regroup waits for everyone of whose loss this worker is not sure itself.
    if (const Report* report = ReportIn(*message); report != nullptr && !stopped_) {
      for (const Loss& loss : report->lost) control_.Suspect(loss.rank);
      for (const Rank rank : report->unreachable) control_.Suspect(rank);
    }
    machine.Receive(*message);
  });
  bell_.Wake();
}

void MembershipDriver::OnLost(Rank rank, const absl::Status& cause) {
  // The cause reads "lost WORKER (ADDRESS): WHAT WAS SEEN".
  const absl::string_view text = cause.message();
  const size_t name_end = text.find("): ");
  const std::string seen(name_end == absl::string_view::npos ? text : text.substr(name_end + 3));
  Use([&](Membership& machine) {
    const ViewPtr view = machine.view();
    if (const Member* member = view->Find(rank)) machine.Lose(*member, seen);
  });
  bell_.Wake();
}

void MembershipDriver::Leave(const std::string& reason) {
  Use([&](Membership& machine) {
    leaving_ = true;
    machine.Leave(reason);
  });
  bell_.Wake();
}

void MembershipDriver::AwaitGone() {
  do {
    std::unique_lock lock(mutex_);
    if (ended_.wait_for(lock, absl::ToChronoNanoseconds(kInterruptInterval),
                        [this] { return machine_.Gone() || stopped_; })) {
      return;
    }
  } while (!InterruptRequested());
}

void MembershipDriver::Stop() {
  {
    const std::lock_guard lock(mutex_);
    stopped_ = true;
  }
  ended_.notify_all();
  if (ticker_.joinable()) ticker_.join();
}

void MembershipDriver::Guard(Epoch epoch, std::shared_ptr<Waiter> waiter) {
  Use([&](Membership& /*machine*/) {
    guarded_epoch_ = epoch;
    guarded_ = std::move(waiter);
  });
}

absl::Status MembershipDriver::eviction() {
  const std::lock_guard lock(mutex_);
  return eviction_;
}

// Ticks that a pause swallows are not made up for, so no one is blamed for that time.
void MembershipDriver::RunTicks() {
  pthread_setname_np(pthread_self(), "ringmend-ticks");
  const auto interval = absl::ToChronoNanoseconds(settings_.probe_interval);
  std::unique_lock lock(mutex_);
  while (!ended_.wait_for(lock, interval, [this] { return stopped_; })) {
    machine_.Tick();
    Settle();
    if (machine_.Working() != guarded_epoch_) bell_.Wake();
  }
}

void MembershipDriver::Settle() {
  const std::vector<ViewPtr> decisions = machine_.TakeDecisions();
  const std::vector<Message> messages = machine_.TakeMessages();
  if (guarded_ && machine_.Working() != guarded_epoch_) {
    std::exchange(guarded_, nullptr)->Abort(absl::AbortedError("the epoch is over"));
  }
  if (stopped_) return;
  for (const Message& message : messages)
    control_.Post(PeerInfoOf(message.to), EncodeLetter(message));
  for (const ViewPtr& view : decisions) {
    // A leaver goes on probing those whose confirmation it awaits.
    if (!view->Has(machine_.self())) continue;
    control_.SetMembers(PeersOf(*view));
    Announce(*view);
  }
  if (machine_.out() && !leaving_ && eviction_.ok()) {
    const int rank = settings_.rank;
    eviction_ = absl::AbortedError(absl::StrCat(NameWorker(settings_, rank, settings_.peers[rank]),
                                                " is out of the job: ", *machine_.out()));
    Log(rank, eviction_.message());
  }
  if (machine_.Gone()) ended_.notify_all();
}

void MembershipDriver::Announce(const View& view) const {
  for (const Departure& departure : view.departures) {
    if (departure.orderly && departure.reason == kFinished) continue;
    const PeerInfo card = PeerInfoOf(departure.member);
    Log(settings_.rank, absl::StrCat("lost ", NameWorker(settings_, ToInt(card.rank), card.address),
                                     ": ", departure.reason));
  }
}

}  // namespace ringmend
