// The C interface, as a C program sees an installed copy of it.
#include <gmock/gmock.h>

#include "absl/strings/str_split.h"
#include "tests/support/cluster.h"

namespace ringmend::test {
namespace {

TEST(CInterface, ExportsTheListedSymbols) {
  Process list("nm",
               {"sh", "-c", R"(nm -D --defined-only -j "$0" | grep ^ringmend)", RINGMEND_LIBRARY});
  ASSERT_TRUE(list.Exits(0));
  const auto lines = [](const std::string& text) -> std::vector<std::string> {
    return absl::StrSplit(text, '\n', absl::SkipEmpty());
  };
  EXPECT_THAT(lines(list.Output()), testing::UnorderedElementsAreArray(
                                        lines(ReadFile(RINGMEND_TESTS "/surface/symbols.txt"))));
}

TEST(CInterface, RefusesBadArgumentsSurvivesAKillAndTakesAReplacement) {
  const TempDir dir;
  ASSERT_TRUE(Succeeds({RINGMEND_CMAKE, "--install", RINGMEND_BUILD, "--prefix", dir / "prefix"}));
  constexpr const char* kCompile =
      R"sh(export PKG_CONFIG_PATH=$(dirname "$(find "$0" -name ringmend.pc)")
         cc -std=c99 -pedantic -Wall -Wextra -Werror -fsanitize=address,undefined \
           -fno-sanitize-recover=all "$1" -o "$2" $(pkg-config --cflags --libs ringmend))sh";
  const std::string trainer = dir / "trainer";
  ASSERT_TRUE(Succeeds({"sh", "-c", kCompile, dir / "prefix",
                        std::string(RINGMEND_TESTS) + "/c/trainer.c", trainer}));

  Cluster job({.ranks = 3, .hosting = Hosting::kMixed, .settings = {{"on-failure", "continue"}}});
  for (int rank = 0; rank < job.size(); ++rank) {
    if (job.HasDaemon(rank)) job.StartDaemon(rank);
    job.StartTrainer(rank, {trainer, "first"});
  }
  ASSERT_TRUE(job.AllPrint("under way"));
  job.trainer(1).Kill();
  ASSERT_TRUE(job.AllPrint("the subgroup lost rank 1", 1));
  ASSERT_TRUE(job.AllPrint("members: 0 2", 1));
  job.StartTrainer(1, {trainer, "replacement"});
  EXPECT_TRUE(job.AllPrint("finished with the same state"));
  EXPECT_TRUE(job.Finishes());  // A sanitizer's report, of a leak too, changes the exit code.
}

}  // namespace
}  // namespace ringmend::test
