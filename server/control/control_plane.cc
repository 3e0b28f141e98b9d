#include "server/control/control_plane.h"

#include "collectives/base/errors.h"
#include "collectives/base/interrupt.h"
#include "server/control/joiner.h"
#include "server/control/peer_codec.h"
#include "server/control/reliable_sender.h"
#include "server/rpc/access.h"

namespace ringmend {
namespace {

// How often Flush checks for Ctrl-C, and for receivers that have been lost in the meantime.
constexpr absl::Duration kFlushPoll = absl::Milliseconds(20);

ProbeError ProbeErrorOf(const grpc::Status& status) {
  const grpc::StatusCode code = status.error_code();
  if (code == grpc::NOT_FOUND || code == grpc::UNAUTHENTICATED || code == grpc::UNIMPLEMENTED) {
    return {.conclusive = true, .what = "another process has taken its port"};
  }
  return {.conclusive = WasRefused(status), .what = Explain(status)};
}

class GrpcControlPlane final : public ControlPlane,
                               private PeerServer::Handler,
                               private Prober::Network {
 public:
  GrpcControlPlane(const Settings& settings, const PeerInfo& own, Listener& listener)
      : settings_(settings),
        self_(own.identity()),
        listener_(listener),
        server_(std::make_unique<PeerServer>(settings, own.secret, static_cast<Handler&>(*this))),
        joiner_(settings, own, directory_),
        prober_(settings, self_, directory_, *this, listener),
        sender_(self_, directory_, server_->client(), prober_, 3 * settings.failure_timeout) {}

  absl::Status Serve(const std::vector<grpc::Service*>& services) override {
    RINGMEND_TRY(CheckReachable(settings_));
    for (grpc::Service* service : services) server_->AddService(service);
    const absl::Status opened = server_->Open();
    return absl::IsNotFound(opened) ? absl::OkStatus() : opened;
  }

  absl::StatusOr<PeerTable> Join(Waiter& waiter) override {
    absl::StatusOr<PeerTable> members = joiner_.Run(*server_, waiter);
    if (members.ok()) prober_.SetMembers(*members);
    return members;
  }

  void SetServing(bool serving) override { server_->SetServing(serving); }
  Prober& prober() override { return prober_; }
  Messenger& messenger() override { return sender_; }

  std::unique_ptr<Link> Dial(const PeerInfo& peer, const LinkHello& hello) override {
    return server_->hub().Dial(MakeChannel(settings_, peer.address, Traffic::kTensors),
                               ToInt(peer.rank), hello);
  }

  void Flush() override {
    const absl::Duration deadline = Uptime() + settings_.failure_timeout;
    while (!interrupted_ && Uptime() < deadline) {
      if (prober_.Flush(kFlushPoll) && sender_.Flush(kFlushPoll)) return;
      if (InterruptRequested()) interrupted_ = true;
    }
  }

  void Stop(std::shared_ptr<void> services) override {
    prober_.Stop();
    server_->Close(interrupted_ ? absl::ZeroDuration() : settings_.failure_timeout);
    PeerServer::Destroy(std::move(server_), std::move(services));
  }

 private:
  grpc::Status Handle(const v1::HelloRequest& request, v1::HelloResponse& response) override {
    return joiner_.OnHello(request, response);
  }

  grpc::Status Refuse(const v1::HelloRequest& request, const grpc::Status& denial) override {
    return joiner_.OnUnauthorized(request, denial.error_message());
  }

  grpc::Status Handle(const v1::ProbeRequest& request, v1::ProbeResponse& response) override {
    const Probe probe = Unpack(request);
    if (probe.to != self_) return {grpc::NOT_FOUND, "the probe is for another worker"};
    response = Pack(prober_.OnProbe(probe));
    return grpc::Status::OK;
  }

  grpc::Status Handle(const v1::PostRequest& request, v1::PostResponse& /*response*/) override {
    const int from = request.from().rank();
    if (!IsInJob(from)) return {grpc::INVALID_ARGUMENT, "the job has no such rank"};
    std::optional<PeerMessage> message = Unpack(request.message(), settings_.peers.size());
    if (message && sender_.IsNew(request)) listener_.OnMessage(Rank{from}, *std::move(message));
    return grpc::Status::OK;
  }

  grpc::Status Handle(const v1::ProgressRequest& request, v1::ProgressResponse& response) override {
    const CallProgress progress = listener_.ProgressIn(GroupId{request.group()});
    response.set_begun(static_cast<uint64_t>(progress.begun));
    response.set_pending_nanos(absl::ToInt64Nanoseconds(progress.pending_for));
    response.set_pid(progress.pid);
    response.set_host(progress.host);
    response.set_stack(progress.stack);
    response.set_closed(progress.closed);
    return grpc::Status::OK;
  }

  grpc::Status Handle(const v1::AssignRequest& request, v1::AssignResponse& response) override {
    if (request.protocol() != kPeerProtocol || request.count() == 0 ||
        request.count() > kMaxPeers) {
      return {grpc::FAILED_PRECONDITION,
              "it runs Ringmend " RINGMEND_VERSION ": install one release on every host"};
    }
    const absl::StatusOr<RankAssignment> assigned =
        listener_.AssignRanks(static_cast<int>(request.count()));
    if (!assigned.ok()) {
      return {static_cast<grpc::StatusCode>(assigned.status().code()),
              std::string(assigned.status().message())};
    }
    response.set_redirect(assigned->redirect);
    response.mutable_ranks()->Add(assigned->ranks.begin(), assigned->ranks.end());
    Settings current = settings_;
    std::ranges::fill(current.peers, "");
    for (const PeerInfo& member : *assigned->members)
      current.peers[ToInt(member.rank)] = member.address;
    for (const auto& [name, text] : SharedSettings(current))
      (*response.mutable_settings())[name] = text;
    if (!current.job_id.job.empty()) (*response.mutable_settings())["job-id"] = current.job_id.job;
    return grpc::Status::OK;
  }

  void Connect(const LinkHello& hello, std::unique_ptr<Link> link) override {
    if (IsInJob(hello.from)) listener_.OnLink(hello, std::move(link));
  }

  // It sets no deadline. The detector does the timing, and a deadline would wake gRPC's timer
  // thread for each probe.
  void SendProbe(const std::string& address, const Probe& probe, ProbeDone done) override {
    server_->client().Call(
        address, &PeerClient::Stub::AsyncProbe, Pack(probe), absl::InfiniteDuration(),
        [done = std::move(done)](const grpc::Status& status, const v1::ProbeResponse& response) {
          status.ok() ? done(Unpack(response)) : done(ProbeErrorOf(status));
        },
        PeerClient::IfDown::kHedge);
  }

  void Disconnect(const std::string& address) override { server_->client().Disconnect(address); }
  void BreakLinks(Rank rank) override { server_->hub().CancelLinksTo(ToInt(rank)); }

  bool IsInJob(int64_t rank) const {
    return rank >= 0 && std::cmp_less(rank, settings_.peers.size());
  }

  const Settings& settings_;
  const Identity self_;
  Listener& listener_;
  std::atomic<bool> interrupted_ = false;  // The user does not want to wait for an orderly end.
  PeerDirectory directory_{settings_.peers};
  std::unique_ptr<PeerServer> server_;
  Joiner joiner_;
  Prober prober_;
  ReliableSender sender_;
};

}  // namespace

std::unique_ptr<ControlPlane> ControlPlane::Create(const Settings& settings, const PeerInfo& own,
                                                   Listener& listener) {
  return std::make_unique<GrpcControlPlane>(settings, own, listener);
}

}  // namespace ringmend
