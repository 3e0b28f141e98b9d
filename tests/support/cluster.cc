#include "tests/support/cluster.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "tests/support/certificates.h"

namespace ringmend::test {

std::ostream& operator<<(std::ostream& out, Hosting hosting) {
  if (hosting == Hosting::kMixed) return out << "mixed";
  return out << (hosting == Hosting::kDaemon ? "daemon" : "embedded");
}

SettingTexts WriteTlsFiles(const TlsPem& pem, const std::string& prefix) {
  SettingTexts texts;
  const auto write = [&](const char* setting, const char* suffix, const std::string& text) {
    if (!text.empty()) WriteFile(texts[setting] = prefix + suffix, text);
  };
  write("tls-cert", ".pem", pem.cert);
  write("tls-key", ".key", pem.key);
  write("tls-ca", ".ca", pem.ca);
  return texts;
}

SettingTexts OverLink(const std::string& link, SettingTexts settings) {
  settings["transport"] = link == "tcp_tls" ? "tcp" : link;
  if (link == "tcp_tls") {
    static const TempDir kDir;
    static const SettingTexts kTls = WriteTlsFiles(UsualCertificate(), kDir / "worker");
    settings.insert(kTls.begin(), kTls.end());
  }
  return settings;
}

Cluster::Cluster(ClusterOptions options)
    : options_(std::move(options)), daemons_(size()), trainers_(size()) {
  for (int rank = 0; rank < size(); ++rank) {
    ports_.push_back(ReservedPort::Take().value());
    std::string host = options_.network != nullptr ? Network::AddressOf(HostOf(rank)) : "127.0.0.1";
    if (options_.host_of) host = options_.host_of(rank);
    peers_.push_back(absl::StrCat(host, ":", ports_.back().number()));
  }
}

void Cluster::Start(const Command& script) {
  for (int rank = 0; rank < size(); ++rank) StartRank(rank, script);
}

void Cluster::StartRank(int rank, const Command& script) {
  if (HasDaemon(rank)) StartDaemon(rank);
  StartTrainer(rank, Command{Trainer()} + script);
}

Process& Cluster::StartDaemon(int rank, const Environment& variables) {
  Environment environment = variables;
  environment.merge(VariablesOf(rank));
  daemons_.at(rank).reset();
  daemons_[rank] = std::make_unique<Process>(
      absl::StrCat("daemon ", rank), Placed(rank, {Cli(), "worker", "--socket", SocketOf(rank)}),
      environment);
  return daemon(rank);
}

Process& Cluster::StartTrainer(int rank, const Command& command, const Environment& variables) {
  Environment environment = variables;
  environment.merge(VariablesOf(rank));
  if (HasDaemon(rank)) {
    environment.erase("RINGMEND_PEERS");
    environment.emplace("RINGMEND_WORKER", "unix:" + SocketOf(rank));
  }
  trainers_.at(rank).reset();
  trainers_[rank] =
      std::make_unique<Process>(absl::StrCat("trainer ", rank), Placed(rank, command), environment);
  return trainer(rank);
}

bool Cluster::HasDaemon(int rank) const {
  return options_.hosting == Hosting::kDaemon ||
         (options_.hosting == Hosting::kMixed && rank % 2 == 0);
}

std::string Cluster::SocketOf(int rank) const { return absl::StrCat("@", name_, "-", rank); }

SettingTexts Cluster::SettingsOf(int rank) const {
  SettingTexts texts = options_.settings;
  texts.emplace("rank", absl::StrCat(rank));
  texts.emplace("peers", absl::StrJoin(peers_, ","));
  return texts;
}

Environment Cluster::VariablesOf(int rank) const {
  Environment environment;
  for (const auto& [name, text] : SettingsOf(rank)) environment[VariableOf(name)] = text;
  if (options_.network != nullptr) environment.emplace("RINGMEND_TOKEN", name_);
  return environment;
}

int Cluster::HostOf(int rank) const {
  return options_.placement.empty() ? rank : options_.placement.at(rank);
}

Command Cluster::Placed(int rank, const Command& command) const {
  return (options_.network != nullptr ? options_.network->On(HostOf(rank)) : Command()) +
         options_.wrapper + command;
}

testing::AssertionResult Cluster::EachTrainer(
    int except, absl::FunctionRef<testing::AssertionResult(Process&)> check) {
  for (int rank = 0; rank < size(); ++rank) {
    if (rank == except || !trainers_[rank]) continue;
    if (testing::AssertionResult result = check(trainer(rank)); !result) return result;
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult Cluster::AllPrint(const std::string& text, int except) {
  return EachTrainer(except, [&](Process& process) { return process.Prints(text); });
}

testing::AssertionResult Cluster::AllExit(int code, int except) {
  return EachTrainer(except, [&](Process& process) { return process.Exits(code); });
}

testing::AssertionResult Cluster::Finishes() {
  testing::AssertionResult result = AllExit(0);
  for (const std::unique_ptr<Process>& process : daemons_) {
    if (result && process) result = process->Exits(0);
  }
  return result;
}

testing::AssertionResult Cluster::OthersLose(int rank) {
  const testing::AssertionResult named =
      AllPrint(absl::StrCat("failed: UNAVAILABLE [", rank, "]"), rank);
  return named ? AllExit(1, rank) : named;
}

}  // namespace ringmend::test
