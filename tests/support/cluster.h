// A job of real daemons and trainers that a test starts one by one, with no launcher.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <ostream>
#include <string>
#include <vector>

#include "server/config/port.h"
#include "server/config/settings.h"
#include "tests/support/network.h"
#include "tests/support/process.h"

namespace ringmend::test {

enum class Hosting : uint8_t {
  kDaemon,
  kEmbedded,
  kMixed,  // Even ranks have a daemon.
};
std::ostream& operator<<(std::ostream& out, Hosting hosting);

// A failure-timeout for tests that wait for it, and one that no test lasts long enough to reach.
inline const SettingTexts kQuickVerdicts = {{"failure-timeout", "1s"}, {"probe-interval", "100ms"}};
inline const SettingTexts kNoVerdictOnSilence = {{"failure-timeout", "10m"}};

// Writes the files PREFIX.pem, PREFIX.key and PREFIX.ca, and returns the settings that name them.
// It leaves out the parts of `pem` that are empty.
SettingTexts WriteTlsFiles(const TlsPem& pem, const std::string& prefix);

// Adds the settings for a transport's name, or for "tcp_tls", which is tcp with mutual TLS.
SettingTexts OverLink(const std::string& link, SettingTexts settings = {});

// INSTANTIATE_TEST_SUITE_P(, Suite, kBothHostings, testing::PrintToStringParamName());
inline const auto kBothHostings = testing::Values(Hosting::kDaemon, Hosting::kEmbedded);

struct ClusterOptions {
  int ranks = 4;
  Hosting hosting = Hosting::kDaemon;
  SettingTexts settings;
  const Network* network = nullptr;
  std::vector<int> placement;  // The host in `network` of each rank. Without it, rank R is on R.
  // The name or address by which peers know a rank, if not the usual one.
  std::function<std::string(int rank)> host_of;
  Command wrapper;  // Goes before every command.
};

//   Cluster job({.hosting = Hosting::kEmbedded});
//   job.Start({"init", "allreduce forever"});
//   ASSERT_TRUE(job.AllPrint("under way"));
//   job.trainer(2).Kill();
//   EXPECT_TRUE(job.OthersLose(2));
class Cluster {
 public:
  explicit Cluster(ClusterOptions options);

  // These start a daemon where there should be one, and the trainer of trainer.cc with `script`.
  void Start(const Command& script);
  void StartRank(int rank, const Command& script);

  // A process that is started again is killed first. `variables` replace the usual ones.
  Process& StartDaemon(int rank, const Environment& variables = {});
  Process& StartTrainer(int rank, const Command& command, const Environment& variables = {});

  int size() const { return options_.ranks; }
  bool HasDaemon(int rank) const;
  Process& trainer(int rank) { return *trainers_.at(rank); }
  Process& daemon(int rank) { return *daemons_.at(rank); }
  Process& worker(int rank) { return HasDaemon(rank) ? daemon(rank) : trainer(rank); }

  const std::string& AddressOf(int rank) const { return peers_.at(rank); }
  int PortOf(int rank) const { return ports_.at(rank).number(); }
  std::string SocketOf(int rank) const;  // "@NAME"
  // All that a worker of that rank needs, for Init or as variables.
  SettingTexts SettingsOf(int rank) const;
  Environment VariablesOf(int rank) const;

  // Each of these waits, for every trainer that was started but `except`.
  testing::AssertionResult AllPrint(const std::string& text, int except = -1);
  testing::AssertionResult AllExit(int code, int except = -1);
  // The trainers and the daemons all exit with 0.
  testing::AssertionResult Finishes();
  // Every other trainer fails with UNAVAILABLE, blames `rank` alone and exits.
  testing::AssertionResult OthersLose(int rank);

 private:
  int HostOf(int rank) const;
  Command Placed(int rank, const Command& command) const;
  testing::AssertionResult EachTrainer(int except,
                                       absl::FunctionRef<testing::AssertionResult(Process&)> check);

  const ClusterOptions options_;
  const std::string name_ = UniqueName();
  std::vector<ReservedPort> ports_;
  std::vector<std::string> peers_;
  std::vector<std::unique_ptr<Process>> daemons_;
  std::vector<std::unique_ptr<Process>> trainers_;
};

}  // namespace ringmend::test
