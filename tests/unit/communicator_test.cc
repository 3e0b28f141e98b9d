// The algorithms, with a thread for each member. The conformance suite covers their use by real
// jobs; this one is for the sanitizers, and for placements and splits that those do not produce.
#include <functional>
#include <map>
#include <mutex>
#include <numeric>
#include <thread>
#include <vector>

#include "collectives/host/host_communicator.h"
#include "collectives/shm/region.h"
#include "gtest/gtest.h"
#include "tests/unit/link_pair.h"

namespace ringmend::test {
namespace {

struct Layout {
  LinkKind kind;
  std::vector<int> hosts;
};

// What one member's thread works with.
struct TestMember {
  int rank;
  int size;
  HostCommunicator& communicator;
  uint64_t sequence = 0;

  absl::Status Run(const Call& call) { return communicator.Run(call, ++sequence, nullptr); }
};

void RunOnEachMember(const Layout& layout, const std::function<void(TestMember&)>& script) {
  const int size = static_cast<int>(layout.hosts.size());
  std::vector<int> ranks(size);
  std::iota(ranks.begin(), ranks.end(), 0);
  std::mutex mutex;
  std::map<std::pair<int, int>, LinkPair> pairs;
  std::vector<std::jthread> threads;
  for (const int rank : ranks) {
    threads.emplace_back([&, rank] {
      const auto open = [&](int peer) {
        const std::lock_guard lock(mutex);
        const auto [entry, is_new] = pairs.try_emplace(std::minmax(rank, peer));
        if (is_new) entry->second = NewLinkPair(layout.kind);
        return std::move(entry->second[rank < peer ? 0 : 1]);
      };
      Waiter waiter([](absl::Duration waited) {
        return waited < absl::Minutes(1) ? absl::OkStatus() : absl::DeadlineExceededError("stuck");
      });
      HostCommunicator communicator(
          {Members(ranks), static_cast<size_t>(rank), layout.hosts,
           /*shm=*/layout.kind != LinkKind::kTcp,
           Pipeline{.segment_bytes = size_t{64} << 10, .window = 1 + ranks.size() % 3}},
          open, waiter);
      TestMember member{rank, size, communicator};
      script(member);
    });
  }
}

template <typename T>
Tensor View(std::vector<T>& values, DType dtype = DTypeOf<T>()) {
  return {values.data(), dtype, {std::ssize(values)}};
}

std::vector<int64_t> Series(size_t count, int64_t first, int64_t step = 1) {
  std::vector<int64_t> values(count);
  for (int64_t& value : values) value = std::exchange(first, first + step);
  return values;
}

class Algorithms : public testing::TestWithParam<Layout> {};
INSTANTIATE_TEST_SUITE_P(
    , Algorithms,
    testing::Values(Layout{LinkKind::kShm, {0}}, Layout{LinkKind::kShm, {0, 0}},
                    Layout{LinkKind::kTcp, {0, 0, 0}}, Layout{LinkKind::kFragmenting, {0, 0, 0, 0}},
                    Layout{LinkKind::kFragmenting, {0, 1, 2, 3}},
                    Layout{LinkKind::kShm, {0, 1, 0, 1, 0}}, Layout{LinkKind::kTcp, {0, 0, 2, 0}}));

// Counts of 8-byte elements: none, an eager call, one segment, and more than a block.
constexpr std::array<size_t, 4> kCounts = {0, 3, 4099, 140'001};

void ReduceAndBroadcast(TestMember& self, size_t count) {
  const std::vector<int64_t> input = Series(count * self.size, self.rank);
  const std::vector<int64_t> sum = Series(input.size(), self.size * (self.size - 1) / 2, self.size);
  const int root = self.size - 1;
  for (const Verb verb : {Verb::kAllReduce, Verb::kReduce, Verb::kBroadcast}) {
    std::vector<int64_t> values = input;
    ASSERT_EQ(self.Run({.verb = verb, .root = root, .outputs = {View(values)}}), absl::OkStatus());
    std::vector<int64_t> expected = verb == Verb::kReduce && self.rank != root ? input : sum;
    if (verb == Verb::kBroadcast) expected = Series(input.size(), root);
    EXPECT_TRUE(values == expected) << NameOf(verb) << " of " << count;
  }
}

void MoveParts(TestMember& self, size_t count) {
  const auto width = static_cast<int64_t>(count);
  std::vector<int64_t> own = Series(count, self.rank * width);
  std::vector<int64_t> all(count * self.size);
  ASSERT_EQ(self.Run({.verb = Verb::kAllGather, .outputs = {View(all)}, .inputs = {View(own)}}),
            absl::OkStatus());
  EXPECT_TRUE(all == Series(all.size(), 0)) << count;

  std::vector<int64_t> swapped(all.size());
  ASSERT_EQ(self.Run({.verb = Verb::kAllToAll, .outputs = {View(swapped)}, .inputs = {View(all)}}),
            absl::OkStatus());
  for (int from = 0; from < self.size; ++from) {
    EXPECT_TRUE(std::equal(own.begin(), own.end(), swapped.begin() + from * width)) << count;
  }

  ASSERT_EQ(self.Run({.verb = Verb::kReduceScatter, .outputs = {View(own)}, .inputs = {View(all)}}),
            absl::OkStatus());
  EXPECT_TRUE(own == Series(count, self.rank * width * self.size, self.size)) << count;
}

TEST_P(Algorithms, GiveExactResults) {
  RunOnEachMember(GetParam(), [](TestMember& self) {
    for (const size_t count : kCounts) {
      ReduceAndBroadcast(self, count);
      MoveParts(self, count);
    }
  });
}

TEST_P(Algorithms, ReduceSharedStridedAndPackedTensorsInOneCall) {
  RunOnEachMember(GetParam(), [](TestMember& self) {
    constexpr int64_t kCount = 50'000;
    const auto region = Region::Create(kCount * sizeof(float), Region::Use::kLend).value();
    const std::span shared(reinterpret_cast<float*>(region->data()), kCount);
    std::ranges::fill(shared, 2);
    std::vector<double> gapped(2 * kCount, 2);
    Tensor strided(gapped.data(), DType::kFloat64, {kCount});
    strided.strides = {2};
    std::vector<float> small(5, 2);
    std::vector<float> smaller(3, 2);
    ASSERT_EQ(self.Run({.verb = Verb::kAllReduce,
                        .outputs = {Tensor(shared.data(), DType::kFloat32, {kCount}), strided,
                                    View(small), View(smaller)}}),
              absl::OkStatus());
    EXPECT_EQ(std::ranges::count(shared, 2 * self.size), kCount);
    EXPECT_EQ(std::accumulate(gapped.begin(), gapped.end(), 0.0), 2 * kCount * (self.size + 1));
    EXPECT_EQ(gapped.back(), 2);
    EXPECT_EQ(small.back() + smaller.back(), 4 * self.size);
  });
}

TEST_P(Algorithms, AgreeOnHowToReduceWhoeverHasASharedBuffer) {
  RunOnEachMember(GetParam(), [](TestMember& self) {
    constexpr int64_t kCount = 300'001;
    const auto region = Region::Create(kCount * sizeof(int64_t), Region::Use::kLend).value();
    std::vector<int64_t> ordinary(kCount);
    for (const int sharers : {self.size, 1, 0, self.size}) {
      const std::span values(
          self.rank < sharers ? reinterpret_cast<int64_t*>(region->data()) : ordinary.data(),
          kCount);
      std::ranges::copy(Series(kCount, self.rank), values.begin());
      ASSERT_EQ(self.Run({.verb = Verb::kAllReduce,
                          .outputs = {Tensor(values.data(), DType::kInt64, {kCount})}}),
                absl::OkStatus());
      EXPECT_TRUE(
          std::ranges::equal(values, Series(kCount, self.size * (self.size - 1) / 2, self.size)))
          << sharers;
    }
  });
}

TEST_P(Algorithms, RoundBFloat16Once) {
  RunOnEachMember(GetParam(), [](TestMember& self) {
    // 256 + 1 is a tie, and would round back to 256 at every step. The exact sums 258 and 260 are
    // 0x4381 and 0x4382, and 259 rounds to the even one.
    constexpr std::array<uint16_t, 5> kSums = {0x4380, 0x4380, 0x4381, 0x4382, 0x4382};
    for (const size_t count : {1, 20'001}) {
      std::vector<uint16_t> values(count, self.rank == 0 ? 0x4380 : 0x3f80);
      ASSERT_EQ(self.Run({.verb = Verb::kAllReduce, .outputs = {View(values, DType::kBFloat16)}}),
                absl::OkStatus());
      EXPECT_EQ(std::ranges::count(values, kSums.at(self.size - 1)), std::ssize(values));
    }
  });
}

TEST(SignatureExchange, ShowsBothVersionsToAllAndWritesNothing) {
  RunOnEachMember({LinkKind::kFragmenting, {0, 0, 0}}, [](TestMember& self) {
    std::vector<float> values(self.rank == 2 ? 100'000 : 4, 1);
    EXPECT_EQ(self.Run({.verb = Verb::kAllReduce, .outputs = {View(values)}}),
              absl::FailedPreconditionError(
                  "ranks disagree about a call: rank 0 made all_reduce(float32[4], op=sum) as call "
                  "1, but rank 2 made all_reduce(float32[100000], op=sum) as call 1"));
    EXPECT_EQ(std::ranges::count(values, 1), std::ssize(values));
  });
}

TEST(SignatureExchange, FindsThePairThatDisagreesInAnUnevenExchange) {
  RunOnEachMember({LinkKind::kShm, {0, 0, 0}}, [](TestMember& self) {
    std::vector<std::vector<int32_t>> lists(6, std::vector<int32_t>(2));
    if (self.rank == 1) lists[2].resize(5);
    const absl::Status status =
        self.Run({.verb = Verb::kAllToAll,
                  .outputs = {View(lists[0]), View(lists[1]), View(lists[2])},
                  .inputs = {View(lists[3]), View(lists[4]), View(lists[5])}});
    const std::string text(status.message());
    EXPECT_NE(text.find("rank 1 made all_to_all(out={int32[2], int32[2], int32[5]}"), text.npos);
    EXPECT_NE(text.find("but rank 2 made"), text.npos) << text;
  });
}

}  // namespace
}  // namespace ringmend::test
