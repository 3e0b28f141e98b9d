#include "cli/launch/job.h"

#include <cerrno>

#include "absl/strings/escaping.h"
#include "absl/strings/str_join.h"
#include "collectives/base/errors.h"
#include "collectives/base/job_event.h"
#include "server/bootstrap/rendezvous.h"

namespace ringmend {
namespace {

constexpr char kTokenVariable[] = "RINGMEND_TOKEN";
constexpr char kWorkerVariable[] = "RINGMEND_WORKER";

absl::StatusOr<std::string> RandomHex(size_t bytes) {
  std::string random(bytes, '\0');
  if (getentropy(random.data(), bytes) != 0) return absl::ErrnoToStatus(errno, "getentropy");
  return absl::BytesToHexString(random);
}

// The user's settings, less those that describe a place in some other job.
SettingTexts JobWideSettings(const SettingTexts& given) {
  SettingTexts texts = WithEnvironment(given);
  for (const SettingSpec& spec : SettingSpecs()) {
    if (spec.per_rank) texts.erase(std::string(spec.name));
  }
  texts.erase("peers");
  return texts;
}

Environment SharedEnvironment(const SettingTexts& texts) {
  Environment environment = OwnEnvironment();
  environment.erase(kWorkerVariable);
  for (const SettingSpec& spec : SettingSpecs()) environment.erase(VariableOf(spec.name));
  for (const auto& [name, text] : texts) environment[VariableOf(name)] = text;
  return environment;
}

}  // namespace

// Adds `rank` and `peers` to `texts`.
absl::Status Job::Place(SettingTexts& texts) {
  RendezvousOptions rendezvous = {.address = options_.rendezvous,
                                  .noun = "node",
                                  .index = options_.node_rank,
                                  .count = options_.nodes,
                                  .many_hosts = true};
  for (int i = 0; i <= options_.ranks; ++i) {
    RINGMEND_ASSIGN(ReservedPort port, ReservedPort::Take());
    rendezvous.own_ports.push_back(port.number());
    ports_.push_back(std::move(port));
  }
  RINGMEND_ASSIGN(const AddressTable addresses, Rendezvous(rendezvous, texts));
  std::vector<std::string> peers;
  for (int node = 0; node < options_.nodes; ++node) {
    if (node == options_.node_rank) texts["rank"] = absl::StrCat(peers.size());
    peers.insert(peers.end(), addresses[node].begin(), addresses[node].end() - 1);
  }
  texts["peers"] = peers_ = absl::StrJoin(peers, ",");
  master_ = ParseAddress(addresses.front().back()).value();
  return absl::OkStatus();
}

absl::StatusOr<Job> Job::Plan(const LaunchOptions& options) {
  Job job;
  job.options_ = options;
  SettingTexts texts = JobWideSettings(options.settings);
  job.environment_ = SharedEnvironment(texts);
  RINGMEND_TRY(job.Place(texts));
  absl::StatusOr<Settings> settings = ParseSettings(texts);
  if (!settings.ok()) return absl::InvalidArgumentError(settings.status().message());
  job.settings_ = *std::move(settings);
  if (options.respawns > 0 && job.settings_.on_failure != OnFailure::kContinue) {
    return absl::InvalidArgumentError("--respawn needs --on-failure continue");
  }

  // The id shows in socket names, which every user can list, so the token is drawn apart from it.
  const absl::StatusOr<std::string> id = RandomHex(8);
  const absl::StatusOr<std::string> token = RandomHex(32);
  if (!id.ok()) return id.status();
  if (!token.ok()) return token.status();
  job.id_ = *id;
  RINGMEND_ASSIGN(job.event_listener_,
                  ListenUnix(job.environment_[kLauncherVariable] = "@ringmend-" + *id));
  if (options.nodes == 1 && job.settings_.token.empty()) job.environment_[kTokenVariable] = *token;
  return job;
}

std::string Job::SocketOf(int rank) const { return absl::StrCat("@ringmend-", id_, "-", rank); }

Environment Job::EnvironmentOf(int rank) const {
  Environment environment = environment_;
  if (absl::StatusOr<Address> metrics = ParseAddress(settings_.metrics); metrics.ok()) {
    metrics->port += rank - first_rank();
    environment[VariableOf("metrics")] = metrics->ToString();
  }
  return environment;
}

SpawnOptions Job::Daemon(int rank) const {
  return {.command = {OwnExecutable(), "worker", "--rank", absl::StrCat(rank), "--peers", peers_,
                      "--socket", SocketOf(rank)},
          .environment = EnvironmentOf(rank)};
}

SpawnOptions Job::Trainer(int rank) const {
  Environment environment = EnvironmentOf(rank);
  if (options_.embedded) {
    environment[VariableOf("peers")] = peers_;
  } else {
    environment[kWorkerVariable] = "unix:" + SocketOf(rank);
  }
  for (const char* name : {"RINGMEND_RANK", "RANK", "ROLE_RANK"}) {
    environment[name] = absl::StrCat(rank);
  }
  for (const char* name : {"WORLD_SIZE", "ROLE_WORLD_SIZE"}) {
    environment[name] = absl::StrCat(settings_.peers.size());
  }
  environment["LOCAL_RANK"] = absl::StrCat(rank - first_rank());
  environment["LOCAL_WORLD_SIZE"] = absl::StrCat(options_.ranks);
  environment["GROUP_RANK"] = absl::StrCat(options_.node_rank);
  environment["GROUP_WORLD_SIZE"] = absl::StrCat(options_.nodes);
  environment["ROLE_NAME"] = "default";
  environment["MASTER_ADDR"] = master_.host;
  environment["MASTER_PORT"] = absl::StrCat(master_.port);
  environment["TORCHELASTIC_RUN_ID"] = options_.nodes == 1 ? id_ : master_.ToString();
  environment["TORCHELASTIC_RESTART_COUNT"] = "0";
  environment["TORCHELASTIC_MAX_RESTARTS"] = "0";
  // There is no agent here to host PyTorch's store, so rank 0 must.
  environment["TORCHELASTIC_USE_AGENT_STORE"] = "False";
  // These two are only defaults. Without the first, every rank starts a thread for each core.
  if (options_.ranks > 1) environment.emplace("OMP_NUM_THREADS", "1");
  environment.emplace("PYTHONUNBUFFERED", "1");
  return {.command = options_.command, .environment = std::move(environment)};
}

}  // namespace ringmend
