// What each kind of call does about a loss. All ranks are embedded in this process.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <functional>
#include <thread>
#include <vector>

#include "ringmend/ringmend.h"
#include "tests/continue/embedded_job.h"

namespace ringmend::test {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;

using Calls = EmbeddedJob;

TEST_F(Calls, AverageDividesByThoseWhoTookPart) {
  Start();
  std::vector<std::vector<float>> values = {{}, std::vector(100000, 1.F), std::vector(100000, 4.F)};
  const Work one = group(1).AllReduceAsync(values[1], ReduceOp::kAvg);
  const Work two = group(2).AllReduceAsync(values[2], ReduceOp::kAvg);
  Lose(0);
  ASSERT_TRUE(one.Done(kPatience));
  EXPECT_THAT(group(1).members(), ElementsAre(0, 1, 2));
  EXPECT_THAT(one.Wait().value().members, ElementsAre(1, 2));
  EXPECT_THAT(two.Wait().value().members, ElementsAre(1, 2));
  EXPECT_THAT(group(1).members(), ElementsAre(1, 2));
  EXPECT_EQ(group(2).index(), 1);
  EXPECT_THAT(values[1], Each(2.5F));
  EXPECT_THAT(values[2], Each(2.5F));
}

TEST_F(Calls, ALayoutCallFailsOnceAndThenFollowsTheMembers) {
  Start();
  Lose(1);
  Together({0, 2}, [&](int rank) {
    const std::vector<int> own = {rank + 10};
    std::vector<int> parts(3, -1);
    const absl::Status status = group(rank).AllGather(parts, own).status();
    EXPECT_TRUE(absl::IsUnavailable(status)) << status;
    EXPECT_THAT(LostRanks(status), ElementsAre(1));
    EXPECT_THAT(parts, Each(-1));
    parts.resize(group(rank).size());
    EXPECT_TRUE(group(rank).AllGather(parts, own).ok());
    EXPECT_THAT(parts, ElementsAre(10, 12));
  });
}

TEST_F(Calls, AReduceFinishesAtItsRoot) {
  Start();
  Lose(0);
  Together({1, 2}, [&](int rank) {
    std::vector<int> values(100000, rank);
    EXPECT_THAT(group(rank).Reduce(values, 2).value().members, ElementsAre(1, 2));
    EXPECT_THAT(values, Each(rank == 2 ? 3 : 1));
  });
}

TEST_F(Calls, EveryOtherLayoutCallFailsOnceToo) {
  struct Case {
    std::function<absl::StatusOr<Outcome>(Group&, std::vector<int>& out, std::vector<int>& in)> run;
    std::vector<int> at_rank_0;
  };
  const auto first = [](std::vector<int>& all) { return Tensor(all.data(), DType::kInt32, {1}); };
  const std::vector<Case> cases = {
      {[&](Group& g, auto& out, auto& in) { return g.ReduceScatter(first(out), in); }, {20, -1}},
      {[&](Group& g, auto& out, auto& in) { return g.Gather(out, first(in), 0); }, {0, 20}},
      {[&](Group& g, auto& out, auto& in) { return g.Scatter(first(out), in, 2); }, {20, -1}},
      {[&](Group& g, auto& out, auto& in) { return g.AllToAll(out, in); }, {0, 20}},
  };
  for (const Case& call : cases) {
    Start();
    Lose(1);
    Together({0, 2}, [&](int rank) {
      std::vector<int> in = {10 * rank, 10 * rank + 1, 10 * rank + 2};
      std::vector<int> out(3, -1);
      EXPECT_THAT(LostRanks(call.run(group(rank), out, in).status()), ElementsAre(1));
      EXPECT_THAT(out, Each(-1));
      in.pop_back();
      out.pop_back();
      EXPECT_EQ(call.run(group(rank), out, in).status(), absl::OkStatus());
      EXPECT_TRUE(rank != 0 || out == call.at_rank_0) << testing::PrintToString(out);
      groups_[rank].reset();
    });
  }
}

TEST_F(Calls, ALayoutCallFailsEverywhereIfOneRankIssuedItUnderOldMembers) {
  Start();
  Lose(1);
  Together({0, 2}, [&](int rank) {
    const Work barrier = group(rank).BarrierAsync();
    if (rank == 0) barrier.Wait().IgnoreError();
    const std::vector<int> own = {rank};
    std::vector<int> parts(rank == 0 ? 2 : 3);
    EXPECT_THAT(LostRanks(group(rank).AllGather(parts, own).status()), ElementsAre(1));
    EXPECT_THAT(group(rank).members(), ElementsAre(0, 2));
    EXPECT_TRUE(group(rank).Barrier().ok());
  });
}

TEST_F(Calls, ALossDoesNotHideAMismatch) {
  Start();
  Lose(1);
  Together({0, 2}, [&](int rank) {
    std::vector<int> own = {rank};
    std::vector<int> parts(3);
    const auto outcome = rank == 0 ? group(rank).AllGather(parts, own) : group(rank).AllReduce(own);
    EXPECT_TRUE(absl::IsFailedPrecondition(outcome.status())) << outcome.status();
  });
}

TEST_F(Calls, ABroadcastNeedsOnlyItsRoot) {
  Start();
  Lose(0);
  Together({1, 2}, [&](int rank) {
    std::vector<int> value = {rank};
    EXPECT_THAT(LostRanks(group(rank).Broadcast(value, 0).status()), ElementsAre(0));
    EXPECT_THAT(value, ElementsAre(rank));
    EXPECT_TRUE(group(rank).Broadcast(value, 2).ok());
    EXPECT_THAT(value, ElementsAre(2));
  });
}

// Rank 1 issues its broadcast before it has seen the loss, and rank 2 after, with either root.
TEST_F(Calls, ALostRootFailsABroadcastAlikeWhoeverKnowsOfIt) {
  for (const int second_root : {0, 1}) {
    Start();
    Lose(0);
    std::vector<int> one = {1};
    std::vector<int> two = {2};
    const Work barrier = group(1).BarrierAsync();
    const Work broadcast = group(1).BroadcastAsync(one, 0);
    ASSERT_TRUE(group(2).Barrier().ok());
    for (const absl::Status& status :
         {group(2).Broadcast(two, second_root).status(), broadcast.Wait().status()}) {
      EXPECT_TRUE(absl::IsUnavailable(status)) << status;
      EXPECT_THAT(LostRanks(status), ElementsAre(0));
    }
    EXPECT_THAT(two, ElementsAre(2));
    EXPECT_TRUE(absl::IsInvalidArgument(group(2).Broadcast(two, 3).status()));
    Together({1, 2}, [&](int rank) {
      EXPECT_EQ(group(rank).Barrier().status(), absl::OkStatus());
      groups_[rank].reset();
    });
  }
}

TEST_F(Calls, OnTimeoutEvictFinishesTheCallWithoutTheLateRank) {
  Start({{"on-timeout", "evict"}});
  Together({0, 2}, [&](int rank) {
    std::vector<int> value = {rank + 1};
    EXPECT_THAT(
        group(rank).AllReduce(value, ReduceOp::kSum, {.timeout = absl::Seconds(1)}).value().members,
        ElementsAre(0, 2));
    EXPECT_THAT(value, ElementsAre(4));
  });
  const absl::Status status = group(1).Barrier().status();
  EXPECT_TRUE(absl::IsAborted(status)) << status;
  EXPECT_THAT(std::string(status.message()), HasSubstr("timed out after 1s waiting for rank 1"));
}

TEST_F(Calls, ATimeoutFailsThatCallOnTheLateRankTooAndTheGroupGoesOn) {
  Start();
  const auto fails = [&](int rank) {
    std::vector<int> value = {rank};
    const absl::Status status =
        group(rank).AllReduce(value, ReduceOp::kSum, {.timeout = absl::Seconds(1)}).status();
    EXPECT_TRUE(absl::IsDeadlineExceeded(status)) << status;
    EXPECT_THAT(LostRanks(status), ElementsAre(2));
    EXPECT_THAT(value, ElementsAre(rank));
  };
  Together({0, 1}, fails);
  fails(2);
  Together({0, 1, 2},
           [&](int rank) { EXPECT_EQ(group(rank).Barrier().value().members.size(), 3); });
}

TEST_F(Calls, AMismatchEndsTheGroup) {
  Start();
  Together({0, 1, 2}, [&](int rank) {
    std::vector<float> values(rank == 1 ? 200 : 100);
    const absl::Status status = group(rank).AllReduce(values).status();
    EXPECT_TRUE(absl::IsFailedPrecondition(status)) << status;
    EXPECT_THAT(std::string(status.message()), HasSubstr("float32[200]"));
    EXPECT_TRUE(absl::IsFailedPrecondition(group(rank).Barrier().status()));
  });
}

TEST_F(Calls, MinWorkersStopsTheJob) {
  Start({{"min-workers", "3"}});
  Lose(2);
  Together({0, 1}, [&](int rank) {
    const absl::Status status = group(rank).Barrier().status();
    EXPECT_THAT(std::string(status.message()), HasSubstr("2 of the 3 workers that min-workers"));
    EXPECT_THAT(LostRanks(status), ElementsAre(2));
  });
}

TEST_F(Calls, AReplacementBeginsWithSyncAndGetsTheEldestMembersState) {
  Start();
  Lose(0);
  Join(0);
  EXPECT_THAT(std::string(group(0).Barrier().status().message()), HasSubstr("must be sync"));
  Together({0, 1, 2}, [&](int rank) {
    // Every other element, so that both ends see a strided tensor.
    std::vector<int> state(4, rank);
    Tensor strided(state.data(), DType::kInt32, {2});
    strided.strides = {2};
    EXPECT_TRUE(Eventually([&] { return group(rank).Sync(strided).value().members.size() == 3; }));
    const int kept = rank == 0 ? 1 : rank;
    EXPECT_THAT(state, ElementsAre(kept, rank, kept, rank));
    EXPECT_EQ(group(rank).Barrier().value().members.size(), 3);
  });
}

}  // namespace
}  // namespace ringmend::test
