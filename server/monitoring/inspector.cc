#include "server/monitoring/inspector.h"

#include <algorithm>
#include <atomic>
#include <set>
#include <utility>

#include "ringmend/v1/status.grpc.pb.h"
#include "server/monitoring/metrics.h"
#include "server/rpc/access.h"
#include "server/rpc/shutdown_guard.h"

namespace ringmend {
namespace {

using Health = PeerHealth::Health;

constexpr std::array<const char*, 6> kHealthNames = {"ok",     "unprobed", "silent",
                                                     "absent", "lost",     "finished"};

bool IsIn(Health health) { return health <= Health::kSilent; }

class InspectionService final : public Inspector, private v1::Inspection::Service {
 public:
  InspectionService(Site& site, std::function<WorkerStatus()> worker_status)
      : site_(site), worker_status_(std::move(worker_status)) {}

  grpc::Service* service() override { return this; }

  absl::Status Start() override {
    started_ = true;
    if (site_.settings.metrics.empty()) return absl::OkStatus();
    const auto metrics = ServeMetrics(site_.settings, [this] { return Measure(); });
    if (metrics.ok()) metrics_ = *metrics;
    return metrics.status();
  }

  void Stop() override {
    metrics_.reset();
    guard_.Close();
  }

 private:
  grpc::Status Status(grpc::ServerContext* context, const v1::StatusRequest* /*request*/,
                      v1::StatusResponse* response) override {
    return Answer(*context, [&] { Describe(*response); });
  }

  grpc::Status Trace(grpc::ServerContext* context, const v1::TraceRequest* /*request*/,
                     v1::TraceResponse* response) override {
    return Answer(*context, [&] { response->set_json(site_.recorder.Trace()); });
  }

  grpc::Status Answer(const grpc::ServerContext& context, const std::function<void()>& fill) {
    if (grpc::Status denial = Authorize(site_.settings, context); !denial.ok()) return denial;
    if (started_ && guard_.Pass(fill)) return grpc::Status::OK;
    return {grpc::UNAVAILABLE, "the worker is starting or stopping"};
  }

  void Describe(v1::StatusResponse& response) const;
  void Describe(const ProcessGroup& process_group, std::set<int>& unheard,
                v1::StatusResponse::Group& group) const;
  MetricsSnapshot Measure() const;

  Site& site_;
  const std::function<WorkerStatus()> worker_status_;
  std::atomic<bool> started_ = false;
  ShutdownGuard guard_;
  std::shared_ptr<void> metrics_;
};

void InspectionService::Describe(v1::StatusResponse& response) const {
  const Settings& settings = site_.settings;
  const WorkerStatus worker_status = worker_status_();
  response.set_rank(settings.rank);
  response.set_release(RINGMEND_VERSION);
  response.set_state(!worker_status.failure.ok()    ? "failed"
                     : worker_status.gone           ? "finished"
                     : worker_status.groups.empty() ? "joining"
                                                    : "running");
  response.set_failure(std::string(worker_status.failure.message()));
  response.set_epoch(static_cast<uint64_t>(worker_status.epoch));

  // A frozen rank holds the answer up once, and not for each group.
  std::set<int> unheard;
  for (const PeerHealth::Entry& entry : site_.control->Look().ranks) {
    v1::StatusResponse::Member& member = *response.add_members();
    member.set_rank(entry.rank);
    member.set_address(entry.address);
    if (std::cmp_less(entry.rank, settings.tasks.size()))
      member.set_task(settings.tasks[entry.rank]);
    member.set_health(kHealthNames[static_cast<size_t>(entry.health)]);
    member.set_note(entry.note);
    if (entry.round_trip) member.set_round_trip_seconds(absl::ToDoubleSeconds(*entry.round_trip));
    member.set_link(site_.connections.traffic(entry.rank).link.load());
    if (entry.health >= Health::kSilent) unheard.insert(entry.rank);
  }
  for (const std::shared_ptr<ProcessGroup>& process_group : worker_status.groups) {
    Describe(*process_group, unheard, *response.add_groups());
  }
}

void InspectionService::Describe(const ProcessGroup& process_group, std::set<int>& unheard,
                                 v1::StatusResponse::Group& group) const {
  const Members members = process_group.members();
  std::vector<int> asked;
  for (const int rank : members) {
    group.add_members(rank);
    if (!unheard.contains(rank)) asked.push_back(rank);
  }
  std::map<int, Sequence> begun = site_.control->Progress(process_group.id(), asked);
  begun[site_.settings.rank] = process_group.begun();
  Sequence latest{};
  for (const auto& [rank, call] : begun) latest = std::max(latest, call);

  group.set_id(static_cast<uint64_t>(process_group.id()));
  group.set_completed(static_cast<uint64_t>(process_group.completed()));
  group.set_pending(process_group.Pending());
  group.set_latest(static_cast<uint64_t>(latest));
  for (const int rank : members) {
    if (!begun.contains(rank)) {
      unheard.insert(rank);
      group.add_unanswered(rank);
    } else if (begun[rank] < latest) {
      group.add_late(rank);
    }
  }
}

MetricsSnapshot InspectionService::Measure() const {
  const PeerHealth health = site_.control->Look();
  MetricsSnapshot snapshot{.calls = site_.recorder.totals(),
                           .losses = health.losses,
                           .epoch = static_cast<uint64_t>(worker_status_().epoch)};
  for (const PeerHealth::Entry& entry : health.ranks) {
    if (IsIn(entry.health)) ++snapshot.members;
    if (entry.round_trip) snapshot.round_trip[entry.rank] = *entry.round_trip;
    const ConnectionManager::Traffic& traffic = site_.connections.traffic(entry.rank);
    if (*traffic.link.load() != '\0')
      snapshot.waited[entry.rank] = absl::Nanoseconds(traffic.slept.load());
  }
  return snapshot;
}

}  // namespace

std::unique_ptr<Inspector> Inspector::Make(Site& site,
                                           std::function<WorkerStatus()> worker_status) {
  return std::make_unique<InspectionService>(site, std::move(worker_status));
}

}  // namespace ringmend
