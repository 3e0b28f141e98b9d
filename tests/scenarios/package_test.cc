// The installed package, as a separate CMake project sees it.
#include <filesystem>

#include "tests/support/process.h"

namespace ringmend::test {
namespace {

TEST(Package, ServesAnotherProjectAfterItWasMoved) {
  const TempDir dir;
  ASSERT_TRUE(Succeeds({RINGMEND_CMAKE, "--install", RINGMEND_BUILD, "--prefix", dir / "first"}));
  std::filesystem::rename(dir / "first", dir / "moved");
  ASSERT_TRUE(Succeeds({RINGMEND_CMAKE, "-S", RINGMEND_CONSUMER, "-B", dir / "build",
                        "-DCMAKE_PREFIX_PATH=" + dir / "moved"},
                       absl::Minutes(4)));
  ASSERT_TRUE(Succeeds({RINGMEND_CMAKE, "--build", dir / "build"}, absl::Minutes(4)));

  const Command run = {dir / "moved/bin/ringmend", "run", "-n", "2"};
  for (const Command& hosting : {Command{"--"}, Command{"--embedded", "--"}}) {
    Process job("job", run + hosting + Command{dir / "build/consumer"});
    EXPECT_TRUE(job.Prints("OK, sum 21", 2));
    EXPECT_TRUE(job.Exits(0));
  }
}

}  // namespace
}  // namespace ringmend::test
