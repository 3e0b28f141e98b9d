#include "collectives/nccl/regroup.h"

#include <gtest/gtest.h>

namespace ringmend::test {
namespace {

using Kind = Regrouping::Kind;

constexpr uint64_t kAll = NcclOffer::kCanShrink | NcclOffer::kCanGrow;
constexpr NcclOffer kNewcomer{.abilities = NcclOffer::kCanGrow};

NcclOffer Holder(int rank, int size, uint64_t abilities = kAll) {
  return {7, rank, size, abilities};
}

Regrouping Choose(const std::vector<NcclOffer>& offers) { return ChooseRegrouping(offers); }

TEST(RegroupTest, SurvivorsShrinkIfAllCan) {
  const Regrouping shrink = Choose({Holder(1, 5), Holder(2, 5), Holder(4, 5)});
  EXPECT_EQ(shrink.kind, Kind::kShrink);
  EXPECT_EQ(shrink.excluded, std::vector({0, 3}));
  EXPECT_EQ(Choose({Holder(1, 3), Holder(2, 3, 0)}).kind, Kind::kInit);
  EXPECT_EQ(Choose({Holder(0, 3), kNewcomer}).kind, Kind::kInit);
  EXPECT_EQ(Choose({Holder(0, 3), {8, 1, 3, kAll}}).kind, Kind::kInit);
  EXPECT_EQ(Choose({Holder(0, 2), Holder(1, 2)}).kind, Kind::kInit);
}

TEST(RegroupTest, AGroupGrowsOnlyAtItsEnd) {
  EXPECT_EQ(Choose({Holder(0, 2), Holder(1, 2), kNewcomer}).kind, Kind::kGrow);
  EXPECT_EQ(Choose({Holder(0, 2), Holder(1, 2), {}}).kind, Kind::kInit);
  EXPECT_EQ(Choose({Holder(0, 2), kNewcomer, Holder(1, 2)}).kind, Kind::kInit);
  EXPECT_EQ(Choose({kNewcomer, Holder(0, 2), Holder(1, 2)}).kind, Kind::kInit);
}

}  // namespace
}  // namespace ringmend::test
