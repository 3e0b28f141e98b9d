// Init and Connect, which choose a backend.
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <string>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "client/daemon/daemon_backend.h"
#include "client/embedded/embedded.h"
#include "client/group_impl.h"
#include "client/init_with_ranks.h"
#include "collectives/base/errors.h"
#include "collectives/base/exhaustion.h"
#include "collectives/base/resources.h"
#include "ipc/job_event.h"
#include "ringmend/ringmend.h"
#include "server/bootstrap/cluster.h"
#include "server/config/settings.h"

namespace ringmend {
namespace {

constexpr std::string_view kScheme = "unix:";

// Validates the settings of a daemon's client. Rank and peers are the daemon's, so placeholders
// stand in for them.
absl::StatusOr<Settings> ParseClientSettings(SettingTexts texts) {
  for (const SettingSpec& spec : SettingSpecs()) {
    if (spec.per_rank) texts.erase(std::string(spec.name));
  }
  ResetSizeSettings(texts);
  texts.erase("on-timeout");
  texts["rank"] = "0";
  texts["peers"] = "127.0.0.1:1";
  return ParseSettings(texts);
}

// Empty if it is not set.
std::string Variable(const std::string& name) {
  const char* text = std::getenv(name.c_str());
  return text != nullptr ? text : "";
}

// Whether `options` describe another job than the one that this process has inherited from its
// launcher. A daemon that was started by hand sets no rank, and its trainer may repeat its peers.
bool IsSeparateJob(const Options& options) {
  const bool has_inherited_job =
      !Variable("RINGMEND_PEERS").empty() || !Variable("RINGMEND_CLUSTER").empty() ||
      (!Variable("RINGMEND_WORKER").empty() && !Variable("RINGMEND_RANK").empty());
  const auto differs = [&](const std::string& name) {
    return options.contains(name) && options.at(name) != Variable(VariableOf(name));
  };
  return has_inherited_job && (differs("peers") || differs("cluster") || differs("join"));
}

// Leaves out the inherited settings that hold only for the launcher's job: its size and its ports.
absl::StatusOr<Settings> ResolveForSeparateJob(Options options) {
  SettingTexts any_size;
  ResetSizeSettings(any_size);
  if (!options.contains("join")) options.merge(any_size);
  RINGMEND_ASSIGN(Settings settings, ResolveSettings(options));
  if (!options.contains("listen")) settings.listen = settings.peers[settings.rank];
  if (!options.contains("metrics")) settings.metrics.clear();
  return settings;
}

void Renumber(Settings& settings, const std::vector<int>& ranks) {
  const auto is_valid = [](int rank) { return rank >= 0 && std::cmp_less(rank, kMaxPeers); };
  if (ranks.size() != settings.peers.size() || !std::ranges::all_of(ranks, is_valid)) return;
  std::vector<std::string> peers(std::ranges::max(ranks) + 1);
  for (size_t i = 0; i < ranks.size(); ++i) peers[ranks[i]] = settings.peers[i];
  settings.peers = std::move(peers);
  settings.rank = ranks[settings.rank];
}

absl::StatusOr<Group> StartWorker(const Options& options, const std::vector<int>& ranks) {
  // gRPC keeps its threads after its last use, and hangs in a forked child, which lacks them.
  static std::atomic<pid_t> grpc_process = 0;
  if (grpc_process != 0 && grpc_process != getpid()) {
    return absl::CancelledError(
        "a forked child cannot start a worker once its parent has run one, even after closing it; "
        "fork before the first init, or start the child with exec, as Python's \"spawn\" does");
  }
  // The launcher would take a separate job's losses for those of its own job.
  static std::atomic<bool> runs_launchers_worker = false;
  const bool separate = IsSeparateJob(options);
  if (!separate) runs_launchers_worker = true;
  EnableJobEvents(runs_launchers_worker);

  ExplainAborts();
  absl::StatusOr<Settings> settings =
      separate ? ResolveForSeparateJob(options) : ResolveSettings(options);
  if (!absl::IsInvalidArgument(settings.status())) grpc_process = getpid();
  if (!settings.ok()) return settings.status();
  Renumber(*settings, ranks);
  return Group::Impl::CreateWorld(StartEmbedded(*std::move(settings)));
}

absl::StatusOr<Group> ConnectToDaemon(std::string_view address, const Options& options) {
  if (!address.starts_with(kScheme)) {
    return absl::InvalidArgumentError(
        absl::StrCat("the daemon's address \"", absl::CEscape(std::string(address)),
                     "\" must be unix:PATH or unix:@NAME, as given to its --socket"));
  }
  const SettingTexts texts = WithEnvironment(options);
  RINGMEND_ASSIGN(const Settings own, ParseClientSettings(texts));
  return Group::Impl::CreateWorld(
      ConnectDaemon(std::string(address.substr(kScheme.size())), texts, own.join_timeout));
}

}  // namespace

absl::StatusOr<Group> Init(const Options& options) {
  RINGMEND_TRY(EnsureMemoryReserve());
  const std::string daemon = Variable("RINGMEND_WORKER");
  if (!daemon.empty() && !IsSeparateJob(options)) return Connect(daemon, options);
  return InitWithRanks(options, {});
}

absl::StatusOr<Group> InitWithRanks(const Options& options, const std::vector<int>& ranks) {
  RINGMEND_TRY(EnsureMemoryReserve());
  return CatchExhaustion([&] { return StartWorker(options, ranks); });
}

absl::StatusOr<Group> Connect(std::string_view address, const Options& options) {
  RINGMEND_TRY(EnsureMemoryReserve());
  return CatchExhaustion([&] { return ConnectToDaemon(address, options); });
}

}  // namespace ringmend
