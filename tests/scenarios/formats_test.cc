// Cluster descriptions, as schedulers write them and as people type and save them.
#include <gtest/gtest.h>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "server/bootstrap/cluster_formats.h"

namespace ringmend::test {
namespace {

template <typename T>
std::string Shown(const absl::StatusOr<std::vector<T>>& result) {
  return result.ok() ? absl::StrJoin(*result, " ") : std::string(result.status().message());
}

std::string Shown(const absl::StatusOr<TfCluster>& result) {
  if (!result.ok()) return std::string(result.status().message());
  return absl::StrCat(result->rank, " ", result->tasks[result->rank], " of ",
                      absl::StrJoin(result->peers, " "));
}

using Table = std::vector<std::pair<std::string, std::string>>;

template <typename Parser>
void ExpectRefusals(Parser parse, const Table& table) {
  for (const auto& [text, complaint] : table) {
    const auto result = parse(text);
    EXPECT_TRUE(absl::IsInvalidArgument(result.status())) << text.substr(0, 200);
    EXPECT_PRED_FORMAT2(testing::IsSubstring, complaint, Shown(result));
  }
}

TEST(NodeList, KeepsZerosAndOrder) {
  EXPECT_EQ(Shown(ExpandNodeList("n[008-011],gpu-a[1,3],solo")),
            "n008 n009 n010 n011 gpu-a1 gpu-a3 solo");
  EXPECT_EQ(Shown(ExpandNodeList("n[9-10,02]")), "n9 n10 n02");
  EXPECT_EQ(Shown(ExpandNodeList("r[1-2]n[0,5].ib")), "r1n0.ib r1n5.ib r2n0.ib r2n5.ib");
}

TEST(NodeList, NamesWhatIsWrong) {
  ExpectRefusals(ExpandNodeList, {{"n[3-1]", "\"3-1\""},
                                  {"n[1-", "no closing bracket"},
                                  {"n[a]", "\"a\""},
                                  {"n1]", "\"n1]\""},
                                  {"a,,b", "empty"},
                                  {"n[0-999999999]", "limit of 4096"},
                                  {"a[1-99]b[1-99]", "limit of 4096"}});
}

TEST(TaskCounts, Repeat) {
  EXPECT_EQ(Shown(ExpandTaskCounts("2(x3),1")), "2 2 2 1");
  ExpectRefusals(ExpandTaskCounts,
                 {{"2(3)", "\"2(3)\""}, {"", "N(xM)"}, {"4000(x4000)", "limit of 4096"}});
}

TEST(HostFile, ReadsLikeTheCleanOneHoweverItWasSaved) {
  for (const char* text : {
           "a:7400\na:7401\nb:7400\n[::1]:9000\n",
           "a slots=2\nb\n[::1]:9000",
           "\xef\xbb\xbf# trainers\r\n\r\na slots=2  # two GPUs\r\n  b\r\n\r\n[::1]:9000\r\n",
           "a\tSlots = 2\tmax_slots=8\rb\xc2\xa0slots=1\r[::1]:9000#last\r",
           "a max-slots=2\nb \n[::1]:9000\n\n\n",
       }) {
    EXPECT_EQ(Shown(ParseHostFile(text)), "a:7400 a:7401 b:7400 [::1]:9000") << text;
  }
}

TEST(HostFile, NamesTheLine) {
  ExpectRefusals(ParseHostFile, {{"a\n\n# b\nA:7400\n", "line 1 and line 4 both have A:7400"},
                                 {"a:7401\r\na slots=2\r\n", "line 1 and line 2 both have a:7401"},
                                 {"a\nb:4\n", "line 2: the port of \"b:4\" is below 1024"},
                                 {"a slots=0", "line 1: slots is \"0\""},
                                 {"a slots=1 slots=2", "line 1: unexpected \"slots\""},
                                 {"a 4", "line 1: unexpected \"4\""},
                                 {"a,b", "line 1: \"a,b\" is not HOST"},
                                 {"user@a", "line 1: \"user@a\" is not HOST"},
                                 {"a:70000", "line 1: \"a:70000\" is not HOST"},
                                 {"a:65535 slots=2", "past port 65535"},
                                 {"fe80::1:7400", "in brackets"},
                                 {std::string("\xff\xfe\x61\0\n\0", 6), "UTF-8"},
                                 {"# nothing\n", "no host"},
                                 {"a slots=4096\nb", "line 2: more than the limit of 4096"},
                                 {std::string(kMaxClusterBytes + 1, '#'), "limit of 1 MiB"}});
}

std::string Config(const std::string& type, const std::string& index) {
  return R"({"cluster": {"worker": ["w0:2222", "w1:2222"], "evaluator": ["e:2222"],
                         "ps": ["p:2222"], "chief": ["c:2222"]},
             "task": {"type": ")" +
         type + R"(", "index": )" + index + "}}";
}

TEST(TfConfig, PutsTheChiefFirstAndLeavesTheEvaluatorOut) {
  const std::string peers = " of c:2222 w0:2222 w1:2222";
  EXPECT_EQ(Shown(ParseTfConfig(Config("chief", "0"))), "0 /job:chief/task:0" + peers);
  EXPECT_EQ(Shown(ParseTfConfig(Config("worker", "1"))), "2 /job:worker/task:1" + peers);
  EXPECT_EQ(Shown(ParseTfConfig(Config("Worker ", "1.0"))), "2 /job:worker/task:1" + peers);
  EXPECT_EQ(Shown(ParseTfConfig("\xef\xbb\xbf" + Config("worker", "\"1\"") + "\r\n")),
            "2 /job:worker/task:1" + peers);
}

TEST(TfConfig, NamesTheField) {
  ExpectRefusals(ParseTfConfig,
                 {{Config("evaluator", "0"), "task.type is \"evaluator\", which has no rank"},
                  {Config("worker", "2"), "task.index is \"2\", but cluster.worker has 2 tasks"},
                  {Config("worker", "-1"), "task.index is \"-1\""},
                  {Config("worker", "null"), "task.index"},
                  {Config("master", "0"), "cluster.master has 0 tasks"},
                  {R"({"cluster": {"worker": ["a:2222"]}})", "task.type is missing"},
                  {R"({"cluster": {"worker": "a:2222"}})", "cluster.worker is not a list"},
                  {R"({"cluster": {"worker": [7]}})", "cluster.worker[0] is not a string"},
                  {R"({"cluster": {"chief": ["a:2222"], "worker": ["a:2222"]}})",
                   "cluster.chief[0] and cluster.worker[0] both have a:2222"},
                  {"{\n'cluster': {}}", "line 2"},
                  {"[]", "cluster.worker"},
                  {std::string(500'000, '['), "not JSON"}});
}

}  // namespace
}  // namespace ringmend::test
