#include "server/inspector.h"

#include <algorithm>
#include <atomic>
#include <set>
#include <utility>

#include "ringmend/v1/status.grpc.pb.h"
#include "server/access.h"
#include "server/gate.h"
#include "server/metrics.h"

namespace ringmend {
namespace {

using Health = Survey::Health;

constexpr std::array<const char*, 6> kHealthNames = {"ok",     "unprobed", "silent",
                                                     "absent", "lost",     "finished"};

bool IsIn(Health health) { return health <= Health::kSilent; }

class InspectionService final : public Inspector, private v1::Inspection::Service {
 public:
  InspectionService(Site& site, std::function<Glimpse()> glimpse)
      : site_(site), glimpse_(std::move(glimpse)) {}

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
    gate_.Close();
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
    if (started_ && gate_.Pass(fill)) return grpc::Status::OK;
    return {grpc::UNAVAILABLE, "the worker is starting or stopping"};
  }

  void Describe(v1::StatusResponse& response) const;
  void Describe(const Team& team, std::set<int>& unheard, v1::StatusResponse::Group& group) const;
  Figures Measure() const;

  Site& site_;
  const std::function<Glimpse()> glimpse_;
  std::atomic<bool> started_ = false;
  Gate gate_;
  std::shared_ptr<void> metrics_;
};

void InspectionService::Describe(v1::StatusResponse& response) const {
  const Settings& settings = site_.settings;
  const Glimpse glimpse = glimpse_();
  response.set_rank(settings.rank);
  response.set_release(RINGMEND_VERSION);
  response.set_state(!glimpse.failure.ok()   ? "failed"
                     : glimpse.gone          ? "finished"
                     : glimpse.teams.empty() ? "joining"
                                             : "running");
  response.set_failure(std::string(glimpse.failure.message()));
  response.set_epoch(static_cast<uint64_t>(glimpse.epoch));

  // A frozen rank holds the answer up once, and not for each group.
  std::set<int> unheard;
  for (const Survey::Entry& entry : site_.control->Look().ranks) {
    v1::StatusResponse::Member& member = *response.add_members();
    member.set_rank(entry.rank);
    member.set_address(entry.address);
    if (std::cmp_less(entry.rank, settings.tasks.size()))
      member.set_task(settings.tasks[entry.rank]);
    member.set_health(kHealthNames[static_cast<size_t>(entry.health)]);
    member.set_note(entry.note);
    if (entry.round_trip) member.set_round_trip_seconds(absl::ToDoubleSeconds(*entry.round_trip));
    member.set_link(site_.mesh.traffic(entry.rank).link.load());
    if (entry.health >= Health::kSilent) unheard.insert(entry.rank);
  }
  for (const std::shared_ptr<Team>& team : glimpse.teams) {
    Describe(*team, unheard, *response.add_groups());
  }
}

void InspectionService::Describe(const Team& team, std::set<int>& unheard,
                                 v1::StatusResponse::Group& group) const {
  const Members members = team.members();
  std::vector<int> asked;
  for (const int rank : members) {
    group.add_members(rank);
    if (!unheard.contains(rank)) asked.push_back(rank);
  }
  std::map<int, Sequence> begun = site_.control->Progress(team.id(), asked);
  begun[site_.settings.rank] = team.begun();
  Sequence latest{};
  for (const auto& [rank, call] : begun) latest = std::max(latest, call);

  group.set_id(static_cast<uint64_t>(team.id()));
  group.set_completed(static_cast<uint64_t>(team.completed()));
  group.set_pending(team.Pending());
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

Figures InspectionService::Measure() const {
  const Survey survey = site_.control->Look();
  Figures figures{.calls = site_.recorder.totals(),
                  .losses = survey.losses,
                  .epoch = static_cast<uint64_t>(glimpse_().epoch)};
  for (const Survey::Entry& entry : survey.ranks) {
    if (IsIn(entry.health)) ++figures.members;
    if (entry.round_trip) figures.round_trip[entry.rank] = *entry.round_trip;
    const Mesh::Traffic& traffic = site_.mesh.traffic(entry.rank);
    if (*traffic.link.load() != '\0')
      figures.waited[entry.rank] = absl::Nanoseconds(traffic.slept.load());
  }
  return figures;
}

}  // namespace

std::unique_ptr<Inspector> Inspector::Make(Site& site, std::function<Glimpse()> glimpse) {
  return std::make_unique<InspectionService>(site, std::move(glimpse));
}

}  // namespace ringmend
