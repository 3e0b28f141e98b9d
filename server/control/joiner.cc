#include "server/control/joiner.h"

#include <algorithm>
#include <chrono>
#include <future>
#include <memory>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "collectives/base/errors.h"
#include "health/detector/neighbours.h"
#include "server/config/address.h"
#include "server/control/peer_codec.h"
#include "server/rpc/access.h"

namespace ringmend {
namespace {

constexpr absl::Duration kHelloLimit = absl::Seconds(3);
constexpr absl::Duration kFarewellLimit = absl::Milliseconds(250);
// A worker that starts later calls in by itself, so these do not set how fast a job forms.
constexpr absl::Duration kFirstRetry = absl::Milliseconds(50);
constexpr absl::Duration kLongestRetry = absl::Seconds(1);
constexpr absl::Duration kFirstReport = absl::Seconds(1);
constexpr absl::Duration kLongestBetweenReports = absl::Seconds(30);
constexpr size_t kRanksTriedAtOnce = 8;
constexpr size_t kMostAbsentDescribed = 4;
constexpr int kMostStrangersLogged = 10;
constexpr size_t kLongestValueShown = 300;

std::string ValueOf(const v1::HelloRequest& request, const std::string& name) {
  const auto found = request.settings().find(name);
  return found == request.settings().end() ? "unset" : found->second;
}

std::string Shortened(const std::string& text) {
  return text.size() > kLongestValueShown ? text.substr(0, kLongestValueShown) + "..." : text;
}

// Whether `host` resolves, and to loopback addresses alone.
std::optional<bool> IsLocalOnly(const std::string& host) {
  const absl::StatusOr<std::vector<std::string>> numbers = Resolve(host);
  if (!numbers.ok()) return std::nullopt;
  return std::all_of(numbers->begin(), numbers->end(), IsLoopback);
}

}  // namespace

absl::Status CheckReachable(const Settings& settings) {
  const absl::StatusOr<Address> own = ParseAddress(settings.peers[settings.rank]);
  if (!own.ok()) return own.status();
  if (settings.listen != own->ToString() || IsLoopback(own->host) ||
      IsLocalOnly(own->host) != true) {
    return absl::OkStatus();
  }
  std::set<std::string> seen = {own->host};
  for (const std::string& peer : settings.peers) {
    const std::string host = ParseAddress(peer).value_or(*own).host;
    if (!seen.insert(host).second || IsLocalOnly(host) != false) continue;
    return absl::FailedPreconditionError(absl::StrCat(
        own->host, " resolves to the loopback address ",
        Resolve(own->host).value_or(std::vector<std::string>(1)).front(), " here, where ", host,
        " cannot reach it: give it its real address in /etc/hosts, put that address in peers, or ",
        "set listen to 0.0.0.0:", own->port));
  }
  return absl::OkStatus();
}

Joiner::Joiner(const Settings& settings, const PeerInfo& own)
    : settings_(settings),
      shared_(SharedSettings(settings)),
      own_(Pack(IdentityOf(own))),
      born_(Uptime()),
      log_{Pack(own)},
      cards_{{settings.rank, 0}},
      widened_(born_),
      may_be_second_(settings.listen != own.address) {
  log_.front().set_started_unix_nanos(absl::GetCurrentTimeNanos());
  const auto everyone = [](size_t /*position*/) { return true; };
  for (const size_t rank : NeighboursOf(settings.rank, settings.peers.size(), everyone)) {
    contacts_[static_cast<int>(rank)];
  }
  if (may_be_second_) contacts_[settings.rank];
}

absl::StatusOr<std::vector<PeerInfo>> Joiner::Run(PeerServer& server, Waiter& waiter) {
  const absl::Duration start = Uptime();
  absl::Duration next_report = std::min(kFirstReport, settings_.join_timeout / 2);
  std::unique_lock lock(mutex_);
  waiter_ = &waiter;
  while (failure_.ok()) {
    lock.unlock();
    const std::optional<absl::Duration> pause = Step(server);
    const absl::Status woken = pause ? waiter.Sleep({}, *pause) : absl::OkStatus();
    lock.lock();
    if (!pause) break;
    if (!woken.ok()) Fail(woken, !may_be_second_);
    const absl::Duration waited = Uptime() - start;
    if (Complete() || !failure_.ok()) continue;
    if (waited >= settings_.join_timeout) {
      const std::string text = absl::StrCat(NameRanks(Absent()), " did not join within ",
                                            absl::FormatDuration(settings_.join_timeout), ": ");
      Fail(Blaming(absl::DeadlineExceededError(text + DescribeAbsent()), Absent()), false);
    } else if (waited >= next_report) {
      Log(settings_.rank,
          absl::StrCat("waiting for ", NameRanks(Absent()), " to join: ", DescribeAbsent()));
      next_report = waited + std::min(3 * waited, kLongestBetweenReports);
    }
  }
  waiter_ = nullptr;
  if (!failure_.ok()) {
    absl::Status cause = failure_;
    const bool tell_peers = tell_peers_;
    lock.unlock();
    if (tell_peers) SayFarewell(server.client(), cause);
    return cause;
  }
  if (found_running_) return members_;
  std::vector<PeerInfo> cards;
  cards.reserve(cards_.size());
  for (const auto& [rank, index] : cards_) cards.push_back(*Unpack(log_[index]));
  return cards;
}

std::optional<absl::Duration> Joiner::Step(PeerServer& server) {
  const absl::Status opened = server.Open();
  const std::lock_guard lock(mutex_);
  unbound_ = opened;
  if (opened.ok()) return Gossip(server.client());
  if (!absl::IsNotFound(opened) || Uptime() - born_ >= settings_.join_timeout) Fail(opened, false);
  return kLongestRetry;
}

std::optional<absl::Duration> Joiner::Gossip(PeerClient& client) {
  if (found_running_) return std::nullopt;
  const absl::Duration now = Uptime();
  Widen(now);
  absl::Duration pause = kLongestRetry;
  bool done = Complete() && !may_be_second_;
  for (auto& [rank, contact] : contacts_) {
    if (may_be_second_ != (rank == settings_.rank)) continue;
    const bool is_behind = contact.told < log_.size();
    if (Complete() && !is_behind) continue;
    done = false;
    if (contact.in_flight) continue;
    const bool is_up = contact.backoff == absl::ZeroDuration() || Complete();
    if (now >= contact.due || (is_behind && is_up)) {
      Greet(client, rank, contact);
    } else {
      pause = std::min(pause, contact.due - now);
    }
  }
  return done ? std::nullopt : std::optional(pause);
}

// All of a replacement's neighbours may be lost, so it tries a few more ranks now and then.
void Joiner::Widen(absl::Duration now) {
  if (!Mends() || Complete() || now - widened_ < kLongestRetry) return;
  widened_ = now;
  const auto has_answered = [](const auto& entry) { return entry.second.heard > 0; };
  if (std::count_if(contacts_.begin(), contacts_.end(), has_answered) > std::ssize(contacts_) / 2) {
    return;
  }
  const size_t wanted = contacts_.size() + kRanksTriedAtOnce;
  for (int rank = 0; std::cmp_less(rank, settings_.peers.size()) && contacts_.size() < wanted;
       ++rank) {
    if (rank != settings_.rank) contacts_[rank];
  }
}

void Joiner::Greet(PeerClient& client, int rank, Contact& contact) {
  contact.in_flight = true;
  const auto then = [this, rank, told = log_.size()](const grpc::Status& status,
                                                     const v1::HelloResponse& response) {
    const std::lock_guard lock(mutex_);
    if (waiter_ == nullptr) return;
    contacts_[rank].in_flight = false;
    status.ok() ? OnGreeted(rank, told, response) : OnRebuffed(rank, status);
    if (rank == settings_.rank && failure_.ok()) may_be_second_ = false;
    waiter_->Wake();
  };
  client.Call(settings_.peers[rank], &PeerClient::Stub::AsyncHello, Compose(rank, contact),
              kHelloLimit, then);
}

v1::HelloRequest Joiner::Compose(int rank, const Contact& contact) const {
  v1::HelloRequest request;
  request.set_protocol(kPeerProtocol);
  request.set_release(RINGMEND_VERSION);
  *request.mutable_from() = own_;
  *request.mutable_to() = Pack(Identity{Rank{rank}, contact.incarnation});
  request.set_age_nanos(absl::ToInt64Nanoseconds(Uptime() - born_));
  if (contact.incarnation == Incarnation{}) {
    request.mutable_settings()->insert(shared_.begin(), shared_.end());
  }
  for (size_t i = contact.told; i < log_.size(); ++i) *request.add_cards() = log_[i];
  request.set_cards_heard(contact.heard);
  return request;
}

void Joiner::OnGreeted(int rank, size_t told, const v1::HelloResponse& response) {
  if (response.running() && Mends() && !Complete()) {
    found_running_ = true;
    for (const v1::PeerInfo& message : response.cards()) {
      const absl::StatusOr<PeerInfo> card = Unpack(message);
      if (card.ok() && std::cmp_less(ToInt(card->rank), settings_.peers.size())) {
        members_.push_back(*card);
      }
    }
  }
  Contact& contact = contacts_[rank];
  contact.incarnation = Unpack(response.from()).incarnation;
  contact.heard += response.cards_size();
  contact.backoff = absl::ZeroDuration();
  contact.due = Uptime() + kLongestRetry;
  contact.told = std::max(contact.told, told);
  const bool had_all = contact.told == log_.size();
  Merge(response.cards());
  if (had_all) contact.told = log_.size();
}

void Joiner::OnRebuffed(int rank, const grpc::Status& status) {
  const grpc::StatusCode code = status.error_code();
  if (code == grpc::FAILED_PRECONDITION) {
    Fail(absl::FailedPreconditionError(status.error_message()), !may_be_second_);
  } else if (code == grpc::PERMISSION_DENIED) {
    Fail(absl::FailedPreconditionError(absl::StrCat("the worker at ", settings_.peers[rank],
                                                    " refused this one: ", status.error_message())),
         false);
  }
  Contact& contact = contacts_[rank];
  contact.incarnation = {};
  contact.heard = 0;
  contact.problem = Explain(status);
  contact.backoff = std::clamp(2 * contact.backoff, kFirstRetry, kLongestRetry);
  contact.due = Uptime() + contact.backoff;
  // It asks again if it is alive, and the probes find out if it is not.
  if (Complete()) contact.told = log_.size();
}

void Joiner::SayFarewell(PeerClient& client, const absl::Status& cause) {
  const bool is_shared = absl::IsFailedPrecondition(cause) || !LostRanks(cause).empty();
  const absl::Status left = absl::UnavailableError(
      absl::StrCat("lost ", Name(settings_.rank), ": it left while the job was forming"));
  // Ready once no callback holds the promise.
  auto outstanding = std::make_shared<std::promise<void>>();
  const std::future<void> landed = outstanding->get_future();
  std::unique_lock lock(mutex_);
  for (const auto& [rank, contact] : contacts_) {
    if (rank == settings_.rank) continue;
    v1::HelloRequest request = Compose(rank, {.told = log_.size()});
    *request.mutable_failure() = Pack(is_shared ? cause : Blaming(left, {settings_.rank}));
    client.Call(settings_.peers[rank], &PeerClient::Stub::AsyncHello, request, kFarewellLimit,
                [outstanding](const grpc::Status&, const v1::HelloResponse&) {});
  }
  lock.unlock();
  outstanding.reset();
  landed.wait_for(absl::ToChronoNanoseconds(kFarewellLimit));
}

bool Joiner::IsGathering(int rank) {
  const std::lock_guard lock(mutex_);
  return members_.empty() && cards_.contains(rank);
}

void Joiner::SetMembers(const std::vector<PeerInfo>& members) {
  const std::lock_guard lock(mutex_);
  members_ = members;
}

grpc::Status Joiner::OnHello(const v1::HelloRequest& request, v1::HelloResponse& response) {
  const std::lock_guard lock(mutex_);
  if (grpc::Status verdict = Vet(request); !verdict.ok()) return verdict;
  *response.mutable_from() = own_;
  if (IsReplacement(request)) {
    if (members_.empty()) return {grpc::UNAVAILABLE, "its job is only just starting"};
    response.set_running(true);
    for (const PeerInfo& member : members_) *response.add_cards() = Pack(member);
    return grpc::Status::OK;
  }
  if (request.has_failure() && !Complete()) Fail(Unpack(request.failure()), true);
  const size_t known = log_.size();
  Merge(request.cards());
  for (size_t i = request.cards_heard(); i < log_.size(); ++i) *response.add_cards() = log_[i];
  if (const auto found = contacts_.find(request.from().rank()); found != contacts_.end()) {
    found->second.told = log_.size();
    found->second.backoff = absl::ZeroDuration();
  }
  if (waiter_ != nullptr && (log_.size() > known || Complete())) waiter_->Wake();
  return grpc::Status::OK;
}

grpc::Status Joiner::Vet(const v1::HelloRequest& request) {
  const int rank = request.from().rank();
  if (request.protocol() != kPeerProtocol) {
    return Disagree(rank, absl::StrCat("rank ", rank, " speaks peer protocol ", request.protocol(),
                                       " (Ringmend ", Shortened(request.release()), ") but rank ",
                                       settings_.rank, " speaks ", kPeerProtocol, " (Ringmend ",
                                       RINGMEND_VERSION, "): install one release on every host"));
  }
  if (request.settings().empty() && request.to().incarnation() != own_.incarnation()) {
    return {grpc::UNAVAILABLE, "it has restarted"};
  }
  const auto held = cards_.find(rank);
  const bool is_rival =
      held != cards_.end() && log_[held->second].id().incarnation() != request.from().incarnation();
  if (is_rival && (rank == settings_.rank || (Complete() && !Mends()))) {
    return {grpc::PERMISSION_DENIED,
            absl::StrCat(Name(rank), " is already taken; does another worker have the same rank?")};
  }
  return request.settings().empty() ? grpc::Status::OK : Compare(request);
}

bool Joiner::IsReplacement(const v1::HelloRequest& request) const {
  if (!Mends() || !Complete()) return false;
  const auto held = cards_.find(request.from().rank());
  return held == cards_.end() || Unpack(log_[held->second].id()) != Unpack(request.from()) ||
         (found_running_ && request.from().rank() != settings_.rank);
}

grpc::Status Joiner::Compare(const v1::HelloRequest& request) {
  const int rank = request.from().rank();
  const auto contrast = [&](const std::string& name) {
    return absl::StrCat(name, " is ", Shortened(ValueOf(request, name)), " on rank ", rank, " but ",
                        Shortened(shared_.at(name)), " on rank ", settings_.rank);
  };
  const std::string peers = ValueOf(request, "peers");
  if (peers != shared_.at("peers")) {
    // A replacement may have a new address, and old ones for the others.
    const size_t size = 1 + std::count(peers.begin(), peers.end(), ',');
    if (!Mends() || size != settings_.peers.size()) return Stranger(request, contrast("peers"));
    if (!IsReplacement(request)) return {grpc::UNAVAILABLE, contrast("peers")};
  } else if (request.to().rank() != settings_.rank && !IsReplacement(request)) {
    return Stranger(request, absl::StrCat("ranks ", request.to().rank(), " and ", settings_.rank,
                                          " have the same address"));
  }
  for (const auto& [name, text] : shared_) {
    if (name != "peers" && ValueOf(request, name) != text) return Disagree(rank, contrast(name));
  }
  return grpc::Status::OK;
}

grpc::Status Joiner::OnStranger(const v1::HelloRequest& request, const std::string& why) {
  const std::lock_guard lock(mutex_);
  return Stranger(request, why);
}

grpc::Status Joiner::Stranger(const v1::HelloRequest& request, const std::string& why) {
  if (strangers_ < kMostStrangersLogged) {
    ++strangers_;
    Log(settings_.rank,
        absl::StrCat("refused a worker that claims rank ", request.from().rank(), ": ", why));
  }
  if (const int rank = request.from().rank();
      rank >= 0 && std::cmp_less(rank, settings_.peers.size())) {
    refusals_[rank] = why;
  }
  const bool is_elder = Complete() || Uptime() - born_ >= absl::Nanoseconds(request.age_nanos());
  if (is_elder) return {grpc::PERMISSION_DENIED, why};
  return {grpc::UNAVAILABLE, "a worker of another job is there: " + why};
}

grpc::Status Joiner::Disagree(int rank, const std::string& why) {
  if (!Complete() && !cards_.contains(rank)) Fail(absl::FailedPreconditionError(why), true);
  return {grpc::FAILED_PRECONDITION, why};
}

void Joiner::Merge(const google::protobuf::RepeatedPtrField<v1::PeerInfo>& cards) {
  if (Complete()) return;
  for (const v1::PeerInfo& card : cards) {
    const int rank = card.id().rank();
    if (rank == settings_.rank || !Unpack(card).ok() ||
        std::cmp_greater_equal(rank, settings_.peers.size())) {
      continue;
    }
    const auto [held, added] = cards_.emplace(rank, log_.size());
    if (!added && log_[held->second].started_unix_nanos() >= card.started_unix_nanos()) continue;
    held->second = log_.size();
    log_.push_back(card);
  }
}

void Joiner::Fail(absl::Status cause, bool tell_peers) {
  if (!failure_.ok()) return;
  failure_ = std::move(cause);
  tell_peers_ = tell_peers;
  if (waiter_ != nullptr) waiter_->Wake();
}

std::vector<int> Joiner::Absent() const {
  std::vector<int> absent;
  for (int rank = 0; std::cmp_less(rank, settings_.peers.size()); ++rank) {
    if (!cards_.contains(rank)) absent.push_back(rank);
  }
  return absent;
}

std::string Joiner::DescribeAbsent() const {
  if (!unbound_.ok()) return absl::StrCat("this worker is not listening: ", unbound_.message());
  const std::vector<int> absent = Absent();
  std::string text;
  for (size_t i = 0; i < std::min(absent.size(), kMostAbsentDescribed); ++i) {
    const auto contact = contacts_.find(absent[i]);
    absl::StrAppend(&text, i > 0 ? "; " : "", Name(absent[i]), ": ",
                    contact == contacts_.end() ? "not heard of" : contact->second.problem);
    if (const auto refusal = refusals_.find(absent[i]); refusal != refusals_.end()) {
      absl::StrAppend(&text, " (a worker that claimed this rank was refused: ", refusal->second,
                      ")");
    }
  }
  return text;
}

std::string Joiner::Name(int rank) const {
  return NameWorker(settings_, rank, settings_.peers[rank]);
}

}  // namespace ringmend
