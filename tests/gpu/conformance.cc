// Tests that every rank of a job runs, in the same order. The job has at least two ranks.
#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <numeric>
#include <string>
#include <thread>
#include <vector>

#include "absl/strings/str_cat.h"
#include "cli/bench/pattern.h"
#include "tests/gpu/rank.h"

namespace ringmend::test {
namespace {

// What `from` holds for `to`.
Floats Share(int from, int to, size_t count) {
  Floats values(count);
  std::iota(values.begin(), values.end(), static_cast<float>(1000 * from + 100 * to));
  return values;
}

class Calls : public testing::Test {
 protected:
  // Concatenates `part(r)` over all ranks r.
  template <typename Part>
  Floats Joined(Part part) const {
    Floats all;
    for (int other = 0; other < size; ++other) {
      for (const float value : part(other)) all.push_back(value);
    }
    return all;
  }

  // `whole`, cut into parts of `count(r)` elements.
  template <typename Count>
  std::vector<Tensor> Cut(const Array& whole, Count count) const {
    std::vector<Tensor> parts;
    for (size_t other = 0, first = 0; other < static_cast<size_t>(size); ++other) {
      parts.push_back(whole.Slice(first, count(other)));
      first += count(other);
    }
    return parts;
  }

  Floats SumFor(int to, size_t count) const {
    Floats sum(count);
    for (int from = 0; from < size; ++from) {
      const Floats share = Share(from, to, count);
      for (size_t at = 0; at < count; ++at) sum[at] += share[at];
    }
    return sum;
  }

  Group& group = Me().group;
  const int rank = group.rank();
  const int size = group.size();
};

bool NcclCan(DType dtype, ReduceOp op) {
  if (dtype == DType::kBool) return op != ReduceOp::kBXor;
  if (dtype >= DType::kComplex64) return op != ReduceOp::kProd;
  return dtype != DType::kInt16 && dtype != DType::kUInt16 && op < ReduceOp::kBAnd;
}

TEST_F(Calls, EveryReductionIsExactOrRefusedByName) {
  constexpr size_t kCount = 301;
  for (int pair = 0; pair < kDTypeCount * kReduceOpCount; ++pair) {
    const auto dtype = static_cast<DType>(pair / kReduceOpCount);
    const auto op = static_cast<ReduceOp>(pair % kReduceOpCount);
    // NCCL divides before it adds, which is exact only for a power of two.
    if (!CheckDefined(op, dtype).ok() || (op == ReduceOp::kAvg && size % 2 == 1)) continue;
    const std::string name = absl::StrCat(NameOf(op), " of ", NameOf(dtype));
    std::vector<std::byte> input(kCount * SizeOf(dtype));
    Pattern::InputOf(rank, size, dtype, op).Write(input.data(), kCount);
    const Array x(dtype, kCount, input.data());
    const absl::StatusOr<Outcome> outcome = group.AllReduce(x.all(), op);
    if (!NcclCan(dtype, op)) {
      EXPECT_TRUE(Refused(outcome, "NCCL has no " + name));
      continue;
    }
    ASSERT_TRUE(Ok(outcome)) << name;
    EXPECT_EQ(Pattern::Reduced(size, dtype, op).CountWrong(x.Read<std::byte>().data(), kCount), 0)
        << name;
  }
}

// Sums of these numbers are exact, so their mean is rounded only once.
TEST_F(Calls, TheMeanOfBFloat16IsUnbiased) {
  std::vector<uint16_t> same;
  for (int value = 1; value <= 32; ++value) {
    same.push_back(std::bit_cast<uint32_t>(static_cast<float>(value)) >> 16);
  }
  const Array x(DType::kBFloat16, same.size(), same.data());
  ASSERT_TRUE(Ok(group.AllReduce(x.all(), ReduceOp::kAvg)));
  EXPECT_EQ(x.Read<uint16_t>(), same);
  ASSERT_TRUE(Ok(group.Reduce(x.all(), /*root=*/1, ReduceOp::kAvg)));
  EXPECT_EQ(x.Read<uint16_t>(), same);
  const Array part(DType::kBFloat16, 4, same.data());
  ASSERT_TRUE(
      Ok(group.ReduceScatter(part.all(), Cut(x, [](size_t) { return 4; }), ReduceOp::kAvg)));
  EXPECT_EQ(part.Read<uint16_t>(), std::vector(&same[4 * rank], &same[4 * rank + 4]));
}

TEST_F(Calls, Float8) {
  struct Format {
    DType dtype;
    std::vector<uint8_t> counts;  // The numbers from zero to five.
  };
  for (const Format& format : {Format{DType::kFloat8E4M3, {0, 0x38, 0x40, 0x44, 0x48, 0x4a}},
                               Format{DType::kFloat8E5M2, {0, 0x3c, 0x40, 0x42, 0x44, 0x45}}}) {
    const Array x(format.dtype, 1, &format.counts.at(rank + 1));
    ASSERT_TRUE(Ok(group.Broadcast(x.all(), 0)));
    const absl::StatusOr<Outcome> outcome = group.AllReduce(x.all());
    const bool reduces = Me().gpu.ReducesFloat8();
    ASSERT_TRUE(reduces ? Ok(outcome) : Refused(outcome, "from compute capability 9.0 on"));
    EXPECT_EQ(x.Read<uint8_t>()[0], format.counts.at(reduces ? size : 1));
    uint8_t host = 0;
    EXPECT_TRUE(Refused(group.AllReduce(Tensor(&host, format.dtype, {1})), "only GPUs reduce"));
  }
}

TEST_F(Calls, ListsMixTypesAndSizesThatGrow) {
  for (const size_t count : {0, 1, 600'000, 7, 1'100'000}) {
    const Array floats(Floats(count, 1));
    const Array ints(std::vector<int64_t>{rank});
    const Array empty(Floats{});
    ASSERT_TRUE(Ok(group.AllReduce({floats.all(), empty.all(), ints.all()})));
    EXPECT_TRUE(floats.Read() == Floats(count, static_cast<float>(size))) << count;
    EXPECT_EQ(ints.Read<int64_t>()[0], size * (size - 1) / 2);
    ASSERT_TRUE(Ok(group.AllReduce(empty.all())));
  }
}

TEST_F(Calls, AllReduceIntoASeparateOutputAndNeverCompressed) {
  const Array input(Floats(1000, 1));
  const Array output(Floats(1000, 7));
  ASSERT_TRUE(Ok(group.AllReduce(input.all(), {.out = output.all()})));
  EXPECT_TRUE(output.Read() == Floats(1000, static_cast<float>(size)));
  EXPECT_TRUE(input.Read() == Floats(1000, 1));
  EXPECT_TRUE(Refused(group.AllReduce(input.all(), {.compress = Compression::kInt8}),
                      "compression is for real floats in host memory"));
}

TEST_F(Calls, BroadcastAndReduceFromEachRoot) {
  for (int root = 0; root < size; ++root) {
    const Array shorts(std::vector<int16_t>(3, static_cast<int16_t>(rank)));
    ASSERT_TRUE(Ok(group.Broadcast(shorts.all(), root)));
    EXPECT_EQ(shorts.Read<int16_t>(), std::vector<int16_t>(3, static_cast<int16_t>(root)));
    const Array x(Share(rank, 0, 5));
    ASSERT_TRUE(Ok(group.Reduce(x.all(), root)));
    EXPECT_EQ(x.Read(), rank == root ? SumFor(0, 5) : Share(rank, 0, 5));
  }
}

// The first `listing` ranks pass their parts as a list.
TEST_F(Calls, AllGatherAndReduceScatterInEitherForm) {
  for (const int listing : {0, 1, size}) {
    const auto form = [&](const Array& whole) {
      return rank < listing ? Cut(whole, [](size_t) { return 4; }) : std::vector{whole.all()};
    };
    const Array gathered(Floats(4 * size));
    const Array own(Share(rank, 0, 4));
    ASSERT_TRUE(Ok(group.AllGather(form(gathered), own.all())));
    EXPECT_EQ(gathered.Read(), Joined([](int from) { return Share(from, 0, 4); }));
    const Array parts(Joined([&](int to) { return Share(rank, to, 4); }));
    ASSERT_TRUE(Ok(group.ReduceScatter(own.all(), form(parts))));
    EXPECT_EQ(own.Read(), SumFor(rank, 4));
  }
}

// Rank r's part has r elements.
TEST_F(Calls, UnevenPartsInPlace) {
  const auto count = [](size_t other) { return other; };
  const Array whole(Joined([&](int to) { return Share(rank, to, to); }));
  const std::vector<Tensor> parts = Cut(whole, count);
  ASSERT_TRUE(Ok(group.ReduceScatter(parts[rank], parts)));
  ASSERT_TRUE(Ok(group.AllGather(parts, parts[rank])));
  EXPECT_EQ(whole.Read(), Joined([&](int to) { return SumFor(to, to); }));
}

TEST_F(Calls, GatherAndScatter) {
  const int root = size - 1;
  const Array whole(Floats(3 * size));
  const Array own(Share(rank, 0, 3));
  ASSERT_TRUE(Ok(group.Gather(whole.all(), own.all(), root)));
  const Floats all = Joined([](int from) { return Share(from, 0, 3); });
  EXPECT_EQ(whole.Read(), rank == root ? all : Floats(all.size()));
  const Array back(Floats(3));
  ASSERT_TRUE(
      Ok(group.Scatter(rank == root ? whole.Slice(3 * root, 3) : back.all(), whole.all(), root)));
  EXPECT_EQ(back.Read(), rank == root ? Floats(3) : Share(rank, 0, 3));
}

// Rank a has a * b elements for rank b, so rank 0 moves nothing.
TEST_F(Calls, AllToAll) {
  const auto count = [&](size_t other) { return other * rank; };
  const Array in(Joined([&](int to) { return Share(rank, to, count(to)); }));
  const Floats expected = Joined([&](int from) { return Share(from, rank, count(from)); });
  const Array out(Floats(expected.size()));
  ASSERT_TRUE(Ok(group.AllToAll(Cut(out, count), Cut(in, count))));
  EXPECT_EQ(out.Read(), expected);
}

TEST_F(Calls, BadTensorsAreRefusedAndTheGroupGoesOn) {
  const Array x(Floats(8, 1));
  Tensor strided = x.Slice(0, 4);
  strided.strides = {2};
  EXPECT_TRUE(Refused(group.AllReduce(strided), "must be contiguous"));
  Floats host(8);
  Tensor misplaced = x.all();
  misplaced.data = host.data();
  EXPECT_TRUE(Refused(group.AllReduce(misplaced), "its memory is not on GPU"));
  misplaced.device.index = 99;
  EXPECT_TRUE(Refused(group.AllReduce(misplaced), "there is no GPU 99"));
  Tensor elsewhere = x.Slice(4, 4);
  elsewhere.stream = nullptr;
  EXPECT_TRUE(Refused(group.AllReduce({x.Slice(0, 4), elsewhere}), "must name one stream"));

  ASSERT_TRUE(Ok(group.AllReduce(host)));
  ASSERT_TRUE(Ok(group.AllReduce(x.all())));
  EXPECT_EQ(x.Read(), Floats(8, static_cast<float>(size)));
}

TEST_F(Calls, TheDefaultStreamAndManyCallsAhead) {
  const Array x(Share(rank, 0, 2), nullptr);
  for (int call = 0; call < 150; ++call) ASSERT_TRUE(Ok(group.AllReduce(x.all(), ReduceOp::kMax)));
  EXPECT_EQ(x.Read(), Share(size - 1, 0, 2));
}

// These need on-failure=abort.
using Strict = Calls;

TEST_F(Strict, ACallWaitsForItsOwnStreamAndNoOther) {
  const Gpu::Handle busy = Me().gpu.NewStream().value();
  const Array input(Share(rank, 0, 6));
  const Array x(Floats(6));
  const Array sum(Floats(6));
  ASSERT_TRUE(Ok(group.AllReduce(x.all())));
  ASSERT_EQ(x.Read(), Floats(6));
  const auto copy = [](const Array& to, const Array& from) {
    return Me().gpu.Copy(to.all().data, from.all().data, 6 * sizeof(float), to.all().stream).ok();
  };

  StreamBlocker own(Me().stream.get());
  const StreamBlocker other(busy.get());
  ASSERT_TRUE(copy(x, input));
  const Work work = group.AllReduceAsync(x.all());
  // An embedded worker only launches the call, but a daemon waits for it to complete.
  EXPECT_EQ(work.Done(Me().embedded ? absl::Seconds(30) : absl::Milliseconds(100)), Me().embedded);
  own.Open();
  ASSERT_TRUE(Ok(work.Wait()));
  ASSERT_TRUE(copy(sum, x));
  EXPECT_EQ(sum.Read(), SumFor(0, 6));
}

TEST_F(Strict, APendingReceiveDoesNotWaitBehindALaterCollective) {
  if (size == 1) return;
  const Array sum(Floats(4, 0));
  ASSERT_TRUE(Ok(group.AllReduce(sum.all())));  // The first of its kind would wait for all ranks.
  const Array message(Floats(4, static_cast<float>(rank)));
  std::optional<Work> received;
  if (rank == 0) received = group.RecvAsync(message.all(), 1);
  if (rank == 1) {
    absl::SleepFor(absl::Milliseconds(50));
    ASSERT_TRUE(Ok(group.Send(message.all(), 0)));
  }
  ASSERT_TRUE(Ok(group.AllReduce(sum.all())));
  if (!received) return;
  ASSERT_TRUE(Ok(received->Wait()));
  EXPECT_TRUE(message.Read() == Floats(4, 1));
}

TEST_F(Strict, RanksThatAllSendAndThenReceive) {
  const int next = (rank + 1) % size;
  const int before = (rank + size - 1) % size;
  for (const size_t count : {0, 500'000}) {
    const Array out(Share(rank, next, count));
    const Array in{Floats(count)};
    const Work sent = group.SendAsync(out.all(), next, /*tag=*/7);
    ASSERT_TRUE(Ok(group.Recv(in.all(), before, /*tag=*/7)));
    ASSERT_TRUE(Ok(sent.Wait()));
    EXPECT_TRUE(in.Read() == Share(before, rank, count));
  }
}

TEST_F(Strict, GroupsThatShareAStreamLaunchInTheOrderOfIssue) {
  const Members members = group.members();
  Group twin = group.Subgroup({members.begin(), members.end()}).value();
  Group alone = group.Subgroup({rank}).value();
  const Array x(Floats(3, 1));
  std::vector<Work> works;
  // The world group's thread is blocked, while the other groups' threads are not.
  if (rank == 0) std::this_thread::sleep_for(std::chrono::milliseconds(50));
  works.push_back(group.BarrierAsync());
  works.push_back(group.AllReduceAsync(x.all()));
  const Array first(Floats(3));
  works.push_back(alone.AllGatherAsync(first.all(), x.all()));
  for (int round = 0; round < 3; ++round) {
    for (Group* each : {&twin, &group}) works.push_back(each->AllReduceAsync(x.all()));
  }
  for (const Work& work : works) ASSERT_TRUE(Ok(work.Wait()));
  EXPECT_EQ(first.Read(), Floats(3, static_cast<float>(size)));
  EXPECT_EQ(x.Read(), Floats(3, static_cast<float>(std::pow(size, 7))));
}

TEST_F(Strict, ClosingASubgroupLetsItsKernelsFinish) {
  if (rank != 0 && rank != size - 1) return;
  Group ends = group.Subgroup({0, size - 1}).value();
  const Array x(Share(rank, 0, 9));
  ASSERT_TRUE(Ok(ends.AllReduce(x.all(), ReduceOp::kMin)));
  ASSERT_EQ(x.Read(), Share(0, 0, 9));
  StreamBlocker blocker(Me().stream.get());
  const std::jthread opener([&] {
    if (rank != 0) std::this_thread::sleep_for(std::chrono::milliseconds(300));
    blocker.Open();
  });
  ASSERT_TRUE(Ok(ends.AllReduce(x.all())));
  ends.Close();
  EXPECT_EQ(x.Read()[8], 16);
}

}  // namespace
}  // namespace ringmend::test
