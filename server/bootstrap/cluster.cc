#include "server/bootstrap/cluster.h"

#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "collectives/base/errors.h"
#include "ipc/job_event.h"
#include "server/bootstrap/cluster_formats.h"
#include "server/bootstrap/environment.h"
#include "server/bootstrap/interface.h"
#include "server/bootstrap/join_running_job.h"
#include "server/bootstrap/rendezvous.h"
#include "server/config/address.h"
#include "server/config/port.h"
#include "server/rpc/access.h"

namespace ringmend {
namespace {

constexpr char kLoopback[] = "127.0.0.1";

template <typename T>
absl::StatusOr<T> WithSource(absl::string_view source, absl::StatusOr<T> result) {
  if (result.ok()) return result;
  return Invalid(source, ": ", result.status().message());
}

// Leaves `number` as it is if the variable is not set.
absl::Status ReadNumber(const char* name, int least, int most, int& number) {
  const std::string text = Variable(name);
  if (text.empty() || (absl::SimpleAtoi(text, &number) && number >= least && number <= most)) {
    return absl::OkStatus();
  }
  return Invalid(name, ": \"", absl::CHexEscape(text.substr(0, 80)), "\" is not a number from ",
                 least, " to ", most);
}

// Returns MASTER_PORT + 1, since PyTorch's store may be using MASTER_PORT itself. Without that
// variable, the port is a hash of the job's id, so that jobs on one host get different ports. That
// port is below Linux's ephemeral range.
absl::StatusOr<int> FirstPort(absl::string_view job_id) {
  constexpr int kLowest = 10000;
  constexpr int kSpacing = 128;
  constexpr int kChoices = 173;
  int choice = 0;
  for (const unsigned char byte : job_id) choice = (choice * 10 + byte) % kChoices;
  int before = kLowest + choice * kSpacing - 1;
  RINGMEND_TRY(ReadNumber("MASTER_PORT", 1, 65534, before));
  return before + 1;
}

// Hydra, the mpiexec of MPICH and Intel MPI, puts no id in the environment. On one host the process
// id of its proxy serves, which made the socket in PMI_FD.
std::string HydraProxyId() {
  int socket = -1;
  ucred proxy{};
  socklen_t size = sizeof proxy;
  const bool known = Variable("MPI_LOCALNRANKS") == Variable("PMI_SIZE") &&
                     absl::SimpleAtoi(Variable("PMI_FD"), &socket) &&
                     getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &proxy, &size) == 0;
  return known && proxy.pid > 0 ? absl::StrCat(proxy.pid) : "";
}

// The environment variables of a launcher that tells each process its rank, but no addresses.
struct RankVariables {
  const char* launcher;
  const char* rank;
  const char* size;
  const char* local_size;
  std::string (*job_id)();
};

constexpr RankVariables kTorchrun = {"torchrun", "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE",
                                     [] { return Variable("TORCHELASTIC_RUN_ID"); }};
constexpr RankVariables kOpenMpi = {"Open MPI", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
                                    "OMPI_COMM_WORLD_LOCAL_SIZE",
                                    [] { return Variable("PMIX_NAMESPACE"); }};
constexpr RankVariables kMpich = {"mpiexec", "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS",
                                  HydraProxyId};

bool Present(const RankVariables& names) {
  // srun --mpi=pmi2 sets PMI's variables too, and Slurm's own say more.
  if (names.rank == kMpich.rank && Variable(names.local_size).empty() &&
      Variable(names.size) == Variable("SLURM_STEP_NUM_TASKS")) {
    return false;
  }
  return !Variable(names.rank).empty() && !Variable(names.size).empty();
}

absl::Status ReadRank(const RankVariables& names, LaunchInfo& place) {
  place.source = names.launcher;
  if (const std::string id = names.job_id(); !id.empty()) {
    place.launch_id = absl::StrCat(names.launcher, " run ", id);
  }
  RINGMEND_TRY(ReadNumber(names.size, 1, kMaxPeers, place.size));
  return ReadNumber(names.rank, 0, place.size - 1, place.rank);
}

absl::Status ReadRendezvous(const RankVariables& names, LaunchInfo& place) {
  int local_size = 0;
  RINGMEND_TRY(ReadNumber(names.local_size, 1, kMaxPeers, local_size));
  const bool one_host = place.size == 1 || local_size == place.size;
  place.many_hosts = !one_host && local_size > 0;
  const std::string master = one_host ? kLoopback : Variable("MASTER_ADDR");
  if (master.empty()) {
    return Invalid(names.launcher, " does not say where the other ranks are: set MASTER_ADDR to ",
                   "the host of rank 0, or RINGMEND_CLUSTER to a host file");
  }
  RINGMEND_ASSIGN(const int port, FirstPort(names.job_id()));
  const absl::string_view host = absl::StripSuffix(absl::StripPrefix(master, "["), "]");
  place.rendezvous = Address{std::string(host), port}.ToString();
  return WithSource("MASTER_ADDR", ParseAddress(place.rendezvous)).status();
}

absl::Status ReadTfConfig(LaunchInfo& place) {
  RINGMEND_ASSIGN(TfCluster cluster, WithSource("TF_CONFIG", ParseTfConfig(Variable("TF_CONFIG"))));
  place = {.source = "TF_CONFIG",
           .rank = cluster.rank,
           .size = static_cast<int>(cluster.peers.size()),
           .peers = std::move(cluster.peers),
           .tasks = std::move(cluster.tasks)};
  return absl::OkStatus();
}

// Use the step's variables. The job's are also set in the batch script, which is not a rank.
constexpr char kSlurmNodes[] = "SLURM_STEP_NODELIST";
constexpr char kSlurmTasks[] = "SLURM_STEP_TASKS_PER_NODE";

absl::Status ReadSlurmRank(LaunchInfo& place) {
  place.source = "Slurm";
  RINGMEND_TRY(ReadNumber("SLURM_STEP_NUM_TASKS", 1, kMaxPeers, place.size));
  place.launch_id = SlurmLaunchId(place.size);
  return ReadNumber("SLURM_PROCID", 0, kMaxPeers - 1, place.rank);
}

absl::Status ReadSlurmPeers(LaunchInfo& place) {
  RINGMEND_ASSIGN(const auto nodes, WithSource(kSlurmNodes, ExpandNodeList(Variable(kSlurmNodes))));
  RINGMEND_ASSIGN(const auto counts,
                  WithSource(kSlurmTasks, ExpandTaskCounts(Variable(kSlurmTasks))));
  if (counts.size() != nodes.size()) {
    return Invalid(kSlurmNodes, " has ", nodes.size(), " nodes, but ", kSlurmTasks, " has ",
                   counts.size());
  }
  RINGMEND_ASSIGN(const int port, FirstPort(Variable("SLURM_STEP_ID") + Variable("SLURM_JOB_ID")));
  int own_node = -1;
  RINGMEND_TRY(ReadNumber("SLURM_NODEID", 0, kMaxPeers, own_node));

  for (int node = 0; node < std::ssize(nodes); ++node) {
    for (int task = 0; task < counts[node]; ++task) {
      if (std::ssize(place.peers) == place.rank && own_node >= 0 && own_node != node) {
        return Invalid("Slurm put task ", place.rank, " on node ", own_node, ", not ", node,
                       ": start the step with srun --distribution=block");
      }
      place.peers.push_back(
          absl::StrCat(nodes.size() == 1 ? kLoopback : nodes[node], ":", port + task));
    }
  }
  place.size = static_cast<int>(place.peers.size());
  return absl::OkStatus();
}

// The innermost launcher is checked first: srun may start mpirun, and either may start torchrun.
absl::Status ReadLauncher(bool wants_peers, LaunchInfo& place) {
  for (const RankVariables& names : {kTorchrun, kOpenMpi, kMpich}) {
    if (!Present(names)) continue;
    RINGMEND_TRY(ReadRank(names, place));
    return wants_peers ? ReadRendezvous(names, place) : absl::OkStatus();
  }
  if (!Variable("TF_CONFIG").empty()) return ReadTfConfig(place);
  if (!Variable(kSlurmNodes).empty()) {
    RINGMEND_TRY(ReadSlurmRank(place));
    return wants_peers ? ReadSlurmPeers(place) : absl::OkStatus();
  }
  return ReadNumber("JOB_COMPLETION_INDEX", 0, kMaxPeers - 1, place.rank);  // Kubernetes.
}

absl::StatusOr<std::vector<std::string>> ReadHostFile(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  std::string text(kMaxClusterBytes + 1, '\0');
  file.read(text.data(), std::ssize(text));
  if (!file && !file.eof()) return absl::ErrnoToStatus(errno, "cannot read it");
  text.resize(file.gcount());
  return ParseHostFile(text);
}

// Returns the rank whose address has this host's name, with or without a domain, or -1 unless there
// is exactly one.
int RankByHostName(const std::vector<std::string>& peers) {
  const auto is_own = [](const std::string& peer) {
    return IsOwnHostName(ParseAddress(absl::StripAsciiWhitespace(peer)).value_or(Address()).host);
  };
  if (std::ranges::count_if(peers, is_own) != 1) return -1;
  return static_cast<int>(std::ranges::find_if(peers, is_own) - peers.begin());
}

// Reads the peers from the `peers` or `cluster` setting, if either is set.
absl::Status ReadListedPeers(const SettingTexts& texts, LaunchInfo& place) {
  if (texts.contains("peers") && texts.contains("cluster")) {
    return Invalid("cluster: peers is set as well; use one of them");
  }
  if (texts.contains("peers")) {
    place.source = "the peers setting";
    place.peers =
        absl::StrSplit(absl::StripSuffix(absl::StripAsciiWhitespace(texts.at("peers")), ","), ',');
  } else if (texts.contains("cluster")) {
    place.source = "the host file " + absl::Utf8SafeCHexEscape(texts.at("cluster"));
    RINGMEND_ASSIGN(place.peers, WithSource(place.source, ReadHostFile(texts.at("cluster"))));
  }
  place.size = static_cast<int>(place.peers.size());
  return absl::OkStatus();
}

// Reserves a port, unless `listen` names one, and exchanges addresses with the other ranks.
absl::Status RunRendezvous(const SettingTexts& texts, LaunchInfo& place,
                           std::shared_ptr<void>& reservation) {
  RendezvousOptions options = {.address = place.rendezvous,
                               .noun = "rank",
                               .index = place.rank,
                               .count = place.size,
                               .many_hosts = place.many_hosts,
                               .launch_id = place.launch_id};
  if (texts.contains("listen")) {
    RINGMEND_ASSIGN(
        const auto listen,
        WithSource("listen", ParseAddress(absl::StripAsciiWhitespace(texts.at("listen")))));
    if (!IsWildcard(listen.host)) options.own_host = listen.host;
    options.own_ports = {listen.port};
  } else {
    RINGMEND_ASSIGN(ReservedPort port, ReservedPort::Take());
    options.own_ports = {port.number()};
    reservation = std::make_shared<ReservedPort>(std::move(port));
  }
  RINGMEND_ASSIGN(const AddressTable table, Rendezvous(options, texts));
  for (const std::vector<std::string>& addresses : table) place.peers.push_back(addresses[0]);
  return absl::OkStatus();
}

// Replaces `join` by a rank and the peers of the job that it names.
absl::Status TakeFreeRank(const SettingTexts& given, SettingTexts& texts,
                          std::shared_ptr<void>& reservation) {
  for (const char* name : {"rank", "peers", "cluster"}) {
    if (given.contains("join") ? given.contains(name) : texts.contains(name)) {
      return Invalid("join: ", name,
                     " is set as well, but the job chooses the rank and names the peers");
    }
    texts.erase(name);
  }
  RINGMEND_ASSIGN(ReservedPort port, ReservedPort::Take());
  const absl::StatusOr<Address> listen =
      ParseAddress(texts.contains("listen") ? texts["listen"] : "");
  const std::string address = texts.extract("join").mapped();
  RINGMEND_ASSIGN(const std::vector<int> ranks,
                  JoinRunningJob(address, {listen.ok() ? listen->port : port.number()}, texts));
  texts["rank"] = absl::StrCat(ranks[0]);
  reservation = std::make_shared<ReservedPort>(std::move(port));
  return absl::OkStatus();
}

// Where `peers` were listed, applies the variables that choose an interface. This worker is then
// found at its entry, and asks for all later traffic at the interface's address.
absl::Status AdvertiseChosenInterface(const SettingTexts& texts, Settings& settings) {
  // A certificate names the host as `peers` does.
  if (texts.contains("listen") || texts.contains("advertise") || !settings.tls_cert.empty() ||
      !MayListenPublicly(settings)) {
    return absl::OkStatus();
  }
  RINGMEND_ASSIGN(const Address own, ParseAddress(settings.listen));
  const auto is_elsewhere = [&](const std::string& peer) {
    const std::string host = ParseAddress(peer).value_or(own).host;
    return host != own.host && host != "localhost" && !IsLoopback(host);
  };
  if (IsLoopback(own.host) || std::ranges::none_of(settings.peers, is_elsewhere)) {
    return absl::OkStatus();
  }
  const std::string usual = Resolve(own.host).value_or(std::vector{own.host}).front();
  RINGMEND_ASSIGN(const std::string chosen, ChooseOwnHost(usual, /*many_hosts=*/true));
  if (chosen == usual) return absl::OkStatus();
  settings.advertise = Address{chosen, own.port}.ToString();
  settings.listen = Address{WildcardFor(chosen), own.port}.ToString();
  return absl::OkStatus();
}

// The ranks of a host inherit one RINGMEND_METRICS, so each adds its local rank to the port.
absl::Status OffsetMetricsPort(Settings& settings) {
  if (settings.metrics.empty() || !Variable(kLauncherVariable).empty()) {
    return absl::OkStatus();  // `ringmend run` has added it already.
  }
  for (const char* name :
       {"LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID"}) {
    if (Variable(name).empty()) continue;
    RINGMEND_ASSIGN(Address address, ParseAddress(settings.metrics));
    int local_rank = 0;
    RINGMEND_TRY(ReadNumber(name, 0, kMaxPeers - 1, local_rank));
    address.port += local_rank;
    settings.metrics = address.ToString();
    return WithSource("metrics, with the local rank added", ParseAddress(settings.metrics))
        .status();
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<LaunchInfo> FindLaunchInfo(const SettingTexts& texts) {
  LaunchInfo place;
  RINGMEND_TRY(ReadListedPeers(texts, place));
  if (place.peers.empty()) {
    RINGMEND_TRY(ReadLauncher(/*wants_peers=*/true, place));
  } else if (!texts.contains("rank")) {
    LaunchInfo launched;
    RINGMEND_TRY(ReadLauncher(/*wants_peers=*/false, launched));
    if (launched.size > 0 && launched.size != place.size) {
      return Invalid(launched.source, " started ", launched.size, " ranks, but ", place.source,
                     " has ", place.size);
    }
    place.rank = launched.rank >= 0 ? launched.rank : RankByHostName(place.peers);
    place.launch_id = launched.launch_id;
  }
  if (texts.contains("rank") && !absl::SimpleAtoi(texts.at("rank"), &place.rank)) place.rank = -1;
  return place;
}

absl::StatusOr<Settings> ResolveSettings(const SettingTexts& given) {
  RINGMEND_TRY(CheckFreeDescriptors());
  SettingTexts texts = WithEnvironment(given);
  // An argument overrides the environment, even if one gives `peers` and the other `cluster`.
  if (given.contains("peers") != given.contains("cluster")) {
    texts.erase(given.contains("peers") ? "cluster" : "peers");
  }
  std::shared_ptr<void> reservation;
  if (texts.contains("join")) RINGMEND_TRY(TakeFreeRank(given, texts, reservation));
  RINGMEND_ASSIGN(LaunchInfo place, FindLaunchInfo(texts));
  texts.erase("cluster");
  if (!place.rendezvous.empty()) RINGMEND_TRY(RunRendezvous(texts, place, reservation));
  if (place.rank >= 0) texts.emplace("rank", absl::StrCat(place.rank));
  if (!place.peers.empty()) texts.emplace("peers", absl::StrJoin(place.peers, ","));

  absl::StatusOr<Settings> settings = ParseSettings(texts);
  if (!settings.ok()) return settings;
  FillJobId(place.launch_id, *settings);
  if (place.rendezvous.empty()) RINGMEND_TRY(AdvertiseChosenInterface(texts, *settings));
  if (!given.contains("metrics")) RINGMEND_TRY(OffsetMetricsPort(*settings));
  settings->tasks = std::move(place.tasks);
  settings->reservation = std::move(reservation);
  return settings;
}

}  // namespace ringmend
