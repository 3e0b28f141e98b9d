#include "server/control/control.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <utility>

#include "absl/strings/str_cat.h"
#include "collectives/base/errors.h"
#include "collectives/base/interrupt.h"
#include "health/detector/monitor.h"
#include "server/control/joiner.h"
#include "server/control/peer_codec.h"
#include "server/control/reliable_sender.h"
#include "server/rpc/access.h"
#include "server/rpc/peer_server.h"

namespace ringmend {
namespace {

constexpr absl::Duration kProgressLimit = absl::Seconds(1);
// How often Flush looks for Ctrl-C, and whether the addressee of a letter has gone.
constexpr absl::Duration kFlushPoll = absl::Milliseconds(20);

Miss MissOf(const grpc::Status& status) {
  const grpc::StatusCode code = status.error_code();
  if (code == grpc::NOT_FOUND || code == grpc::UNAUTHENTICATED || code == grpc::UNIMPLEMENTED) {
    return {.conclusive = true, .what = "another process has taken its port"};
  }
  return {.conclusive = WasRefused(status), .what = Explain(status)};
}

template <typename Message>
Message Parse(const std::string& bytes) {
  Message message;
  if (!message.ParseFromString(bytes)) message.Clear();
  return message;
}

class GrpcControl final : public Control, private PeerServer::Operator {
 public:
  GrpcControl(Settings settings, const PeerInfo& own, Listener& listener,
              const std::vector<grpc::Service*>& services)
      : settings_(std::move(settings)),
        self_(IdentityOf(own)),
        listener_(listener),
        joiner_(settings_, own),
        monitor_(self_,
                 {settings_.probe_interval, settings_.failure_timeout,
                  settings_.on_failure == OnFailure::kAbort},
                 {.clock = Uptime,
                  .send = [this](const Probe& probe) { Send(probe); },
                  .report = [this](const Notice& notice) { Report(notice); }}),
        server_(std::make_unique<PeerServer>(settings_, own.secret, static_cast<Operator&>(*this),
                                             services)) {}

  ~GrpcControl() override {
    monitor_.Stop();
    PeerServer::Retire(std::move(server_),
                       hurried_ ? absl::ZeroDuration() : settings_.failure_timeout);
  }

  absl::Status Open() { return server_->Open(); }

  absl::StatusOr<std::vector<PeerInfo>> Join(Waiter& waiter) override {
    absl::StatusOr<std::vector<PeerInfo>> cards = joiner_.Run(*server_, waiter);
    if (cards.ok()) SetMembers(*cards);
    return cards;
  }

  void SetMembers(const std::vector<PeerInfo>& members) override {
    joiner_.SetMembers(members);
    std::vector<Identity> identities(members.size());
    std::transform(members.begin(), members.end(), identities.begin(), IdentityOf);
    std::sort(identities.begin(), identities.end());
    {
      const std::lock_guard lock(mutex_);
      for (const PeerInfo& card : members) {
        const PeerInfo before = std::exchange(cards_[card.rank], card);
        // A replacement may have the same name on another machine.
        if (!before.address.empty() && before.incarnation != card.incarnation) {
          server_->client().HangUp(before.address);
        }
      }
    }
    monitor_.Use([&](Detector& detector, absl::Duration now) {
      detector.SetMembers(std::move(identities), now);
    });
  }

  void SetReady() override { server_->SetReady(); }

  std::unique_ptr<Link> Dial(Rank peer, const LinkHello& hello) override {
    return Dial(PeerInfoOf(peer), hello);
  }

  std::unique_ptr<Link> Dial(const PeerInfo& peer, const LinkHello& hello) override {
    return server_->hub().Dial(MakeChannel(settings_, peer.address, Traffic::kTensors),
                               ToInt(peer.rank), hello);
  }

  void Watch(Rank peer) override {
    monitor_.Use([peer](Detector& detector, absl::Duration) { detector.Watch(peer); });
  }

  void Suspect(Rank peer) override {
    monitor_.Use([peer](Detector& detector, absl::Duration) { detector.Suspect(peer); });
  }

  void AnnounceLoss(Rank rank, const std::string& seen) override {
    const bool is_self = rank == self_.rank;
    Announce({Notice::Kind::kLost, is_self ? self_ : IdentityOf(PeerInfoOf(rank)), 0, seen});
    if (!is_self) server_->hub().Abandon(ToInt(rank));
  }

  void AnnounceFinish(const Finish& finish) override {
    Announce({finish.all ? Notice::Kind::kLeft : Notice::Kind::kClosed, self_, ++finishes_,
              Pack(finish).SerializeAsString()});
  }

  void AnnounceFailure(GroupId group, const absl::Status& cause) override {
    Announce(
        {Notice::Kind::kFailed, {}, static_cast<uint64_t>(group), Pack(cause).SerializeAsString()});
  }

  void Flush() override;
  void FlushNews(absl::Duration patience) override { monitor_.Flush(patience); }

  void Post(Rank to, std::string letter) override {
    sender_.Send(PeerInfoOf(to), std::move(letter), ReliableSender::Effort::kInsist);
  }
  void Post(const PeerInfo& to, std::string letter) override {
    sender_.Send(to, std::move(letter), ReliableSender::Effort::kOnce);
  }

  std::vector<int> Late(GroupId group, Sequence call, const std::vector<int>& members) override;
  std::map<int, Sequence> Progress(GroupId group, const std::vector<int>& members) override;
  PeerHealth Look() override;

 private:
  grpc::Status Handle(const v1::HelloRequest& request, v1::HelloResponse& response) override {
    return joiner_.OnHello(request, response);
  }

  grpc::Status Refuse(const v1::HelloRequest& request, const grpc::Status& denial) override {
    return joiner_.OnStranger(request, denial.error_message());
  }

  grpc::Status Handle(const v1::ProbeRequest& request, v1::ProbeResponse& response) override {
    const Probe probe = Unpack(request);
    if (probe.to != self_) return {grpc::NOT_FOUND, "the probe is for another worker"};
    monitor_.Use([&](Detector& detector, absl::Duration now) {
      response = Pack(detector.OnProbe(probe, now));
    });
    return grpc::Status::OK;
  }

  grpc::Status Handle(const v1::PostRequest& request, v1::PostResponse& /*response*/) override {
    const Rank from = Unpack(request.from()).rank;
    if (!IsInJob(ToInt(from))) return {grpc::INVALID_ARGUMENT, "the job has no such rank"};
    if (sender_.IsNew(request)) listener_.OnLetter(from, request.letter());
    return grpc::Status::OK;
  }

  grpc::Status Handle(const v1::ProgressRequest& request, v1::ProgressResponse& response) override {
    response.set_begun(static_cast<uint64_t>(listener_.Begun(GroupId{request.group()})));
    return grpc::Status::OK;
  }

  void Connect(const LinkHello& hello, std::unique_ptr<Link> link) override {
    if (IsInJob(hello.from)) listener_.OnLink(hello, std::move(link));
  }

  bool IsInJob(int64_t rank) const {
    return rank >= 0 && std::cmp_less(rank, settings_.peers.size());
  }

  PeerInfo PeerInfoOf(Rank rank) {
    const std::lock_guard lock(mutex_);
    const auto found = cards_.find(rank);
    if (found != cards_.end()) return found->second;
    return {.rank = rank, .address = IsInJob(ToInt(rank)) ? settings_.peers[ToInt(rank)] : ""};
  }

  void Announce(const Notice& notice) {
    monitor_.Use([&](Detector& detector, absl::Duration) { detector.Announce(notice); });
  }

  bool IsGone(Identity worker);
  void Send(const Probe& probe);
  void Report(const Notice& notice);

  const Settings settings_;
  const Identity self_;
  Listener& listener_;
  std::atomic<uint64_t> finishes_ = 0;
  std::atomic<bool> hurried_ = false;  // The user does not want to wait for an orderly end.

  std::mutex mutex_;
  std::map<Rank, PeerInfo> cards_;  // The last one of every rank that has been a member.

  Joiner joiner_;
  Monitor monitor_;
  std::unique_ptr<PeerServer> server_;
  ReliableSender sender_{self_, server_->client(), 3 * settings_.failure_timeout,
                         [this](Identity worker) { return IsGone(worker); }};
};

void GrpcControl::Send(const Probe& probe) {
  const auto then = [this, peer = probe.to](const grpc::Status& status,
                                            const v1::ProbeResponse& response) {
    monitor_.Use([&](Detector& detector, absl::Duration now) {
      status.ok() ? detector.OnAnswer(peer, Unpack(response), now)
                  : detector.OnMiss(peer, MissOf(status), now);
    });
  };
  // The detector does the timing, and a deadline would wake gRPC's timer thread for each probe.
  server_->client().Call(PeerInfoOf(probe.to.rank).address, &PeerClient::Stub::AsyncProbe,
                         Pack(probe), absl::InfiniteDuration(), then);
}

void GrpcControl::Report(const Notice& notice) {
  if (notice.kind == Notice::Kind::kFailed) {
    listener_.OnGroupFailed(GroupId{notice.number}, Unpack(Parse<v1::Failure>(notice.body)));
    return;
  }
  const PeerInfo card = PeerInfoOf(notice.subject.rank);
  if (IdentityOf(card) != notice.subject) return;
  if (notice.kind != Notice::Kind::kLost) {
    Finish finish = Unpack(Parse<v1::Completed>(notice.body));
    finish.all = notice.kind == Notice::Kind::kLeft;
    listener_.OnFinished(card.rank, finish);
    return;
  }
  const int rank = ToInt(card.rank);
  const std::string name = NameWorker(settings_, rank, card.address);
  const absl::Status cause =
      notice.subject == self_
          ? absl::AbortedError(absl::StrCat(name, " is out of the job: ", notice.body))
          : absl::UnavailableError(absl::StrCat("lost ", name, ": ", notice.body));
  listener_.OnLost(card.rank, Blaming(cause, {rank}));
  server_->hub().Abandon(rank);
  server_->client().HangUp(card.address);
}

void GrpcControl::Flush() {
  const absl::Duration deadline = Uptime() + settings_.failure_timeout;
  while (!hurried_ && Uptime() < deadline) {
    if (monitor_.Flush(kFlushPoll) && sender_.Flush(kFlushPoll)) return;
    if (InterruptRequested()) hurried_ = true;
  }
}

bool GrpcControl::IsGone(Identity worker) {
  bool gone = false;
  monitor_.Use([&](Detector& detector, absl::Duration) { gone = detector.IsGone(worker); });
  return gone;
}

// One that does not answer is not late: if it is frozen, the probes will say so.
std::vector<int> GrpcControl::Late(GroupId group, Sequence call, const std::vector<int>& members) {
  std::vector<int> late;
  for (const auto& [rank, begun] : Progress(group, members)) {
    if (begun < call) late.push_back(rank);
  }
  return late;
}

std::map<int, Sequence> GrpcControl::Progress(GroupId group, const std::vector<int>& members) {
  struct Poll {
    std::mutex mutex;
    std::condition_variable answered;
    size_t answers = 0;
    std::map<int, Sequence> begun;
  };
  const auto poll = std::make_shared<Poll>();
  v1::ProgressRequest request;
  request.set_group(static_cast<uint64_t>(group));
  size_t asked = 0;
  for (const int rank : members) {
    if (Rank{rank} == self_.rank) continue;
    ++asked;
    server_->client().Call(
        PeerInfoOf(Rank{rank}).address, &PeerClient::Stub::AsyncProgress, request, kProgressLimit,
        [poll, rank](const grpc::Status& status, const v1::ProgressResponse& response) {
          const std::lock_guard lock(poll->mutex);
          if (status.ok()) poll->begun[rank] = Sequence{response.begun()};
          ++poll->answers;
          poll->answered.notify_one();
        });
  }
  std::unique_lock lock(poll->mutex);
  poll->answered.wait_for(lock, absl::ToChronoNanoseconds(kProgressLimit),
                          [&] { return poll->answers == asked; });
  return poll->begun;
}

PeerHealth GrpcControl::Look() {
  using Health = PeerHealth::Health;
  PeerHealth health;
  for (int rank = 0; IsInJob(rank); ++rank) {
    const bool is_coming = joiner_.IsGathering(rank);
    health.ranks.push_back(
        {rank, PeerInfoOf(Rank{rank}).address, is_coming ? Health::kUnprobed : Health::kAbsent});
  }
  health.ranks[settings_.rank].health = Health::kOk;
  monitor_.Use([&](Detector& detector, absl::Duration) {
    health.losses = detector.departures();
    for (const Identity& member : detector.members()) {
      if (!IsInJob(ToInt(member.rank))) continue;
      PeerHealth::Entry& entry = health.ranks[ToInt(member.rank)];
      const Notice* fate = detector.news().FateOf(member);
      if (fate != nullptr && fate->kind == Notice::Kind::kLeft) {
        entry.health = Health::kFinished;
      } else if (detector.IsGone(member)) {
        entry.health = Health::kLost;
        if (fate != nullptr) entry.note = fate->body;
        if (fate != nullptr) ++health.losses;
      } else if (member != self_) {
        entry.health = Health::kUnprobed;
      }
    }
    for (const Reading& reading : detector.Readings()) {
      if (!IsInJob(ToInt(reading.peer.rank)) || detector.IsGone(reading.peer)) continue;
      PeerHealth::Entry& entry = health.ranks[ToInt(reading.peer.rank)];
      entry.round_trip = reading.round_trip;
      entry.health = reading.doubted ? Health::kSilent : Health::kOk;
    }
  });
  return health;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Control>> Control::Start(
    const Settings& settings, PeerInfo own, Listener& listener,
    const std::vector<grpc::Service*>& services) {
  RINGMEND_TRY(CheckReachable(settings));
  own.rank = Rank{settings.rank};
  own.address = settings.peers[settings.rank];
  auto control = std::make_unique<GrpcControl>(settings, own, listener, services);
  absl::Status opened = control->Open();
  if (!opened.ok() && !absl::IsNotFound(opened)) return opened;
  return control;
}

}  // namespace ringmend
