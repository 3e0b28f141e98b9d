// What a worker keeps about closed subgroups does not grow with their number.
#include "server/group/closed_groups.h"

#include <gtest/gtest.h>
#include <malloc.h>

#include "server/group/subgroup_ids.h"

namespace ringmend::test {
namespace {

TEST(SubgroupIds, ClosedSubgroupsAreKnownAndTakeNoMemory) {
  constexpr uint64_t kSeries = uint64_t{1} << 40;
  constexpr uint64_t kRounds = 50'000;
  SubgroupIds ids;
  const GroupId open = ids.Open(kSeries);
  const size_t before = mallinfo2().uordblks;
  for (uint64_t round = 0; round < kRounds; ++round) ids.Close(ids.Open(kSeries));
  // Less than any record of each id would take. Other tests' threads may allocate a little.
  EXPECT_LT(mallinfo2().uordblks, before + kRounds * sizeof(GroupId));
  EXPECT_FALSE(ids.IsClosed(open));
  EXPECT_TRUE(ids.IsClosed(GroupId{kSeries + 1}));
  EXPECT_TRUE(ids.IsClosed(GroupId{kSeries + kRounds}));
  EXPECT_FALSE(ids.IsClosed(GroupId{kSeries + kRounds + 1}));
  EXPECT_FALSE(ids.IsClosed(GroupId{kSeries - 1}));
}

TEST(ClosedGroups, ForgetsAGroupThatThisWorkerHasClosedToo) {
  const PeerInfo peer{.rank = Rank{1}, .address = "n2:7400"};
  const GroupId kept{1};
  ClosedGroups closed;
  closed.Add(peer, {.completed = {{kept, Sequence{3}}}});
  for (uint64_t id = 2; id < 100; ++id) {
    closed.Add(peer, {.completed = {{GroupId{id}, Sequence{}}}});
    closed.AddFinished({.rank = Rank{2}}, GroupId{id}, absl::Seconds(1));
    ASSERT_EQ(closed.size(), 3);
    closed.Forget(GroupId{id});
  }
  EXPECT_EQ(closed.size(), 1);
  const auto peers = std::make_shared<const std::vector<PeerInfo>>(std::vector{PeerInfo{}, peer});
  EXPECT_EQ(closed.CheckNoneClosed(kept, Sequence{4}, Members(std::vector{0, 1}), peers).message(),
            "rank 1 has finished (n2:7400)");
}

}  // namespace
}  // namespace ringmend::test
