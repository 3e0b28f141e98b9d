// `ringmend status`, metrics and traces.
#include <csignal>
#include <nlohmann/json.hpp>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "tests/support/cluster.h"

namespace ringmend::test {
namespace {

using Json = nlohmann::json;

// Prints the page at a port of loopback or of a Network, or else the HTTP status.
constexpr char kScraper[] = R"(
import base64, http.client, sys
connection = http.client.HTTPConnection(sys.argv[1])
login = base64.b64encode(f"user:{sys.argv[2]}".encode()).decode()
connection.request("GET", "/metrics", headers={"Authorization": "Basic " + login})
response = connection.getresponse()
print(response.read().decode() if response.status == 200 else f"status {response.status}")
)";

std::string OutputOf(const Command& command, const Environment& variables = {}) {
  Process process("tool", command, variables);
  process.Wait();
  return process.Output();
}

std::string Scrape(const std::string& address, const std::string& password = "",
                   const Command& place = {}) {
  return OutputOf(place + Command{"python3", "-c", kScraper, address, password});
}

// Waits for a status that has all of `texts`.
testing::AssertionResult Shows(const Command& arguments, const Command& texts) {
  std::string output;
  const bool shown = Eventually([&] {
    output = OutputOf(Command{Cli(), "status"} + arguments);
    return std::ranges::all_of(
        texts, [&](const std::string& text) { return absl::StrContains(output, text); });
  });
  return testing::AssertionResult(shown && !absl::StrContains(output, '\x1b')) << output;
}

Json StatusOf(const std::string& address) {
  return Json::parse(OutputOf({Cli(), "status", address, "--json"}));
}

TEST(Status, NamesTheLateRankOnEveryWorkerAlsoBesideAFrozenOne) {
  Cluster job({.hosting = Hosting::kMixed, .settings = kNoVerdictOnSilence});
  job.Start({"init", "allreduce times=2", "2: pause", "allreduce"});
  for (const int rank : {1, 2}) {
    EXPECT_TRUE(
        Shows({job.AddressOf(rank)}, {"is running", "late for call 3: rank 2\n", " ms  shm"}));
  }
  ASSERT_TRUE(Shows({job.AddressOf(0)}, {"completed call 2", "pending: all_reduce (call 3)"}));
  job.worker(3).Freeze();
  const Json status = StatusOf(job.AddressOf(0));
  EXPECT_EQ(status["groups"],
            Json::parse(R"json([{"id": "0", "members": [0, 1, 2, 3], "completed": 2,
      "pending": "all_reduce (call 3)", "latest": 3, "late": [2], "unanswered": [3]}])json"));
  EXPECT_EQ(status["members"][1]["address"], job.AddressOf(1));
  EXPECT_GT(status["members"][1]["round_trip_seconds"], 0);
  job.worker(3).Thaw();
  job.trainer(2).Signal(SIGUSR1);
  EXPECT_TRUE(job.Finishes());
}

TEST(Status, SaysHowLongALateRankHasBeenWaitedForAndWhichProcessItIs) {
  const TempDir dir;
  Cluster job({.ranks = 3, .hosting = Hosting::kMixed});
  job.Start({"init", "1,2: pause", "allreduce"});
  const auto line = [&](int rank) {
    return absl::StrCat(" s, is process ", job.trainer(rank).pid(), " on ",
                        OutputOf({"uname", "-n"}));
  };
  ASSERT_TRUE(Shows({job.AddressOf(1)}, {"rank 1, waited for ", line(1), line(2)}));
  EXPECT_TRUE(
      Eventually([&] { return StatusOf(job.AddressOf(1))["late"][1]["waited_seconds"] > 0.25; }));
  ASSERT_TRUE(Succeeds({Cli(), "status", job.AddressOf(0), "--trace", dir / "trace"}));
  const Json last = Json::parse(ReadFile(dir / "trace"))["traceEvents"].back();
  EXPECT_EQ(last["name"], "all_reduce");
  EXPECT_EQ(last["args"]["result"], "PENDING");
}

TEST(Status, FollowsAJobFromJoiningToALoss) {
  Cluster job({.ranks = 2, .hosting = Hosting::kEmbedded, .settings = {{"transport", "tcp"}}});
  job.StartRank(1, {"init", "pause"});
  ASSERT_TRUE(Shows({"--peers", job.SettingsOf(0)["peers"]}, {"rank 1 is joining", "absent"}));
  Process watcher("watcher", {Cli(), "status", "--watch", job.AddressOf(1)});
  job.StartRank(0, {"init", "pause"});
  ASSERT_TRUE(job.AllPrint("paused"));
  ASSERT_TRUE(watcher.Prints(" ms  tcp"));
  job.trainer(0).Kill();
  EXPECT_TRUE(watcher.Prints("rank 1 is failed"));
  EXPECT_EQ(StatusOf(job.AddressOf(1))["members"][0]["health"], "lost");
  job.trainer(1).Kill();
  EXPECT_TRUE(watcher.Exits(1));
}

using StatusWithoutAJob = NetworkTest;

// In a network namespace of its own, it does not find the launchers of other tests.
TEST_F(StatusWithoutAJob, NeedsAnAddress) {
  const Network network(1);
  EXPECT_TRUE(Process("status", network.On(0) + Command{Cli(), "status"}).Exits(2));
}

TEST(Status, NeedsTheTokenThatTheUserGave) {
  Process run("run", {Cli(), "run", "-n", "1", "--", Trainer(), "init", "pause"},
              {{"RINGMEND_TOKEN", "right"}});
  ASSERT_TRUE(run.Prints("paused"));
  const std::string log = run.Output();
  const size_t start = log.find("127.0.0.1:", log.find("ringmend status"));
  const Command status = {Cli(), "status", log.substr(start, log.find('\n', start) - start)};
  EXPECT_TRUE(Process("status", status, {{"RINGMEND_TOKEN", "right"}}).Exits(0));
  EXPECT_TRUE(Process("status", status, {{"RINGMEND_TOKEN", "wrong"}}).Prints("not this job's"));
  EXPECT_TRUE(
      Process("trace", status + Command{"--trace", "/dev/null"}).Prints("token is missing"));
}

TEST(Trace, HasTheLatestCallsOnRequestAndOnAFailure) {
  const TempDir dir;
  Cluster job({.ranks = 2, .hosting = Hosting::kMixed, .settings = {{"trace-dir", dir / "new"}}});
  job.Start({"init", "allreduce shape=10 times=1100", "pause", "barrier"});
  ASSERT_TRUE(job.AllPrint("paused"));
  ASSERT_TRUE(Succeeds({Cli(), "status", job.AddressOf(1), "--trace", dir / "asked"}));
  const Json asked = Json::parse(ReadFile(dir / "asked"))["traceEvents"];
  ASSERT_EQ(asked.size(), 1 + 1024);
  EXPECT_EQ(asked[1]["args"],
            (Json{{"group", "0"}, {"call", 77}, {"bytes", 40}, {"result", "OK"}}));
  EXPECT_NEAR(asked[1]["ts"].get<double>() / 1e6, absl::ToUnixSeconds(absl::Now()), 600);

  job.trainer(1).Kill();
  job.trainer(0).Signal(SIGUSR1);
  const std::string path = absl::StrCat(dir / "new/rank0-", job.daemon(0).pid(), ".json");
  ASSERT_TRUE(job.daemon(0).Prints(path));
  const Json last = Json::parse(ReadFile(path))["traceEvents"].back();
  EXPECT_EQ(last["name"], "barrier");
  EXPECT_EQ(last["args"]["result"], "UNAVAILABLE");
}

TEST(Metrics, CountCallsWaitingAndLosses) {
  const ReservedPort port = ReservedPort::Take().value();
  const std::string address = absl::StrCat("127.0.0.1:", port.number());
  Cluster job(
      {.ranks = 3, .hosting = Hosting::kEmbedded, .settings = {{"on-failure", "continue"}}});
  const Command script = {"init",           "1: sleep for=2s", "allreduce times=3",
                          "2: exit code=1", "barrier",         "pause"};
  job.StartTrainer(0, Command{Trainer()} + script, {{"RINGMEND_METRICS", address}});
  for (const int rank : {1, 2}) job.StartRank(rank, script);
  ASSERT_TRUE(job.trainer(0).Prints("paused"));
  const std::string page = Scrape(address);
  for (const std::string line :
       {R"(call_seconds_count{rank="0",verb="all_reduce"} 3)",
        R"(call_seconds_bucket{rank="0",verb="barrier",le="+Inf"} 1)",
        R"(call_bytes_total{rank="0",verb="all_reduce"} 12000)", R"(members{rank="0"} 2)",
        R"(losses_total{rank="0"} 1)", R"(epoch{rank="0"} 2)"}) {
    EXPECT_TRUE(absl::StrContains(page, "\nringmend_" + line + "\n")) << line << " in\n" << page;
  }
  const std::string waited = R"(ringmend_peer_wait_seconds_total{rank="0",peer="1"} )";
  ASSERT_TRUE(absl::StrContains(page, waited));
  EXPECT_GT(std::stod(page.substr(page.find(waited) + waited.size())), 0.1);
}

using MetricsOnAHost = NetworkTest;

TEST_F(MetricsOnAHost, TakeAPortARankAndNeedTheTokenBeyondLoopback) {
  const Network network(1);
  const std::string host = Network::AddressOf(0);
  Process run("run",
              network.On(0) + Command{Cli(), "run", "-n", "2", "--metrics", host + ":9100", "--",
                                      Trainer(), "init", "pause"},
              {{"RINGMEND_TOKEN", "right"}});
  ASSERT_TRUE(run.Prints("paused", 2));
  EXPECT_TRUE(absl::StrContains(Scrape(host + ":9101", "right", network.On(0)),
                                R"(ringmend_members{rank="1"} 2)"));
  EXPECT_EQ(Scrape(host + ":9100", "wrong", network.On(0)), "status 401\n");

  const Command worker =
      network.On(0) + Command{Cli(),     "worker",         "--rank",    "0",
                              "--peers", "127.0.0.1:7400", "--metrics", host + ":9100"};
  EXPECT_TRUE(Process("open", worker).Prints("needs a token"));
  EXPECT_TRUE(Process("second", worker + Command{"--insecure"}).Prints("in use"));
}

}  // namespace
}  // namespace ringmend::test
