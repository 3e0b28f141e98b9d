// Every collective, over sizes, types, layouts and forms.
#include <array>

#include "tests/conformance/rank.h"

namespace ringmend::test {
namespace {

constexpr int64_t kKiB = 1024 / sizeof(float);  // In elements.
constexpr int64_t kMiB = 1024 * kKiB;

// One call of a case. Members are named by position.
class Trial {
 public:
  Trial(Group& group, const Case& c)
      : group_(group), case_(c), me_(group.index()), root_(c.root % group.size()) {}

  void AllReduce() {
    const Array data = Single(case_.count).Fill(Input(me_));
    ASSERT_TRUE(Completed(group_, group_.AllReduce(data.tensor(), case_.op)));
    ASSERT_TRUE(data.Holds(Reduced()));
  }

  void Reduce() {
    const Array data = Single(case_.count).Fill(Input(me_));
    ASSERT_TRUE(Completed(group_, group_.Reduce(data.tensor(), RootRank(), case_.op)));
    ASSERT_TRUE(data.Holds(me_ == root_ ? Reduced() : Input(me_)));
  }

  void Broadcast() {
    const Array data = Single(case_.count).Fill(Input(me_));
    ASSERT_TRUE(Completed(group_, group_.Broadcast(data.tensor(), RootRank())));
    ASSERT_TRUE(data.Holds(Input(root_)));
  }

  void AllGather() {
    const Parts parts = MakeParts();
    const Array input = OwnPart(parts).Fill(Input(me_));
    ASSERT_TRUE(Completed(group_, group_.AllGather(parts.tensors(), input.read_only())));
    for (int from = 0; from < group_.size(); ++from) ASSERT_TRUE(parts[from].Holds(Input(from)));
    ASSERT_TRUE(input.Holds(Input(me_)));
  }

  void Gather() {
    const Parts parts = me_ == root_ ? MakeParts() : Parts();
    const Array input = OwnPart(parts).Fill(Input(me_));
    ASSERT_TRUE(Completed(group_, group_.Gather(parts.tensors(), input.read_only(), RootRank())));
    for (int from = 0; me_ == root_ && from < group_.size(); ++from) {
      ASSERT_TRUE(parts[from].Holds(Input(from)));
    }
    ASSERT_TRUE(input.Holds(Input(me_)));
  }

  void Scatter() {
    const Parts parts = me_ == root_ ? Filled(MakeParts()) : Parts();
    const Array output = OwnPart(parts);
    ASSERT_TRUE(Completed(group_, group_.Scatter(output.tensor(), parts.tensors(), RootRank())));
    ASSERT_TRUE(output.Holds(Input(root_, me_)));
    if (me_ == root_) ExpectIntact(parts);
  }

  void ReduceScatter() {
    const Parts parts = Filled(MakeParts());
    const Array output = OwnPart(parts);
    ASSERT_TRUE(
        Completed(group_, group_.ReduceScatter(output.tensor(), parts.tensors(), case_.op)));
    ASSERT_TRUE(output.Holds(Reduced(me_)));
    ExpectIntact(parts);
  }

  void AllToAll() {
    // What `from` sends to `to` has the size CountOf(from + 2 * to).
    const Parts inputs = Filled(MakeParts(/*first=*/me_, /*step=*/2));
    const Parts outputs = MakeParts(/*first=*/2 * me_, /*step=*/1);
    ASSERT_TRUE(Completed(group_, group_.AllToAll(outputs.tensors(), inputs.tensors())));
    for (int from = 0; from < group_.size(); ++from) {
      ASSERT_TRUE(outputs[from].Holds(Input(from, me_)));
    }
    ExpectIntact(inputs);
  }

 private:
  // The data differs from case to case, so that what an earlier call left in a buffer is wrong.
  Recipe RecipeFor(int part) const {
    const int variant = static_cast<int>(case_.layout) * 4 + static_cast<int>(case_.form);
    return {case_.dtype, case_.op, static_cast<int>(case_.count * 16 + variant) * 8 + part};
  }
  Pattern Input(int member, int part = 0) const {
    return InputOf(RecipeFor(part), group_.members()[member]);
  }
  Pattern Reduced(int part = 0) const { return ReductionOf(RecipeFor(part), group_.members()); }
  int RootRank() const { return group_.members()[root_]; }

  int64_t CountOf(int part) const {
    const std::array<int64_t, 4> uneven = {case_.count, case_.count / 3 + 1, 0, 2};
    return case_.form == Form::kUneven ? uneven[part % uneven.size()] : case_.count;
  }
  Array Single(int64_t count) const { return {group_, case_.dtype, count, case_.layout}; }
  Array OwnPart(const Parts& parts) const {
    const bool in_place = case_.form == Form::kInPlace && !parts.tensors().empty();
    return in_place ? parts[me_] : Single(CountOf(me_));
  }
  Parts MakeParts(int first = 0, int step = 1) const {
    if (case_.form == Form::kJoined || case_.form == Form::kInPlace) {
      return Parts::Joined(group_, case_.dtype, case_.count, case_.layout);
    }
    std::vector<int64_t> counts(group_.size());
    for (int i = 0; i < group_.size(); ++i) counts[i] = CountOf(first + i * step);
    return Parts::Separate(group_, case_.dtype, counts, case_.layout);
  }
  Parts Filled(Parts parts) const {
    for (int to = 0; to < group_.size(); ++to) parts[to].Fill(Input(me_, to));
    return parts;
  }
  void ExpectIntact(const Parts& inputs) const {
    for (int to = 0; to < group_.size(); ++to) {
      if (to == me_ && case_.form == Form::kInPlace) continue;
      EXPECT_TRUE(inputs[to].Holds(Input(me_, to))) << "the input changed";
    }
  }

  Group& group_;
  const Case case_;
  const int me_;
  const int root_;
};

struct Collective {
  const char* name;
  void (Trial::*run)();
};

constexpr Collective kAllReduce = {"all-reduce", &Trial::AllReduce};
constexpr Collective kReduce = {"reduce", &Trial::Reduce};
constexpr Collective kBroadcast = {"broadcast", &Trial::Broadcast};
constexpr Collective kReduceScatter = {"reduce-scatter", &Trial::ReduceScatter};
constexpr Collective kAllGather = {"all-gather", &Trial::AllGather};
constexpr Collective kGather = {"gather", &Trial::Gather};
constexpr Collective kScatter = {"scatter", &Trial::Scatter};
constexpr Collective kAllToAll = {"all-to-all", &Trial::AllToAll};

void Check(Group& group, std::initializer_list<Collective> collectives, const Case& c) {
  for (const Collective& collective : collectives) {
    if (testing::Test::HasFailure()) return;
    SCOPED_TRACE(testing::Message() << collective.name << ": " << c);
    (Trial(group, c).*collective.run)();
  }
}

void CheckThoseWithParts(Group& group, const Case& c) {
  Check(group, {kReduceScatter, kAllGather, kGather, kScatter, kAllToAll}, c);
}

TEST(Collectives, TakeFewerElementsThanRanks) {
  for (const int count : {0, 1, 3}) CheckEveryCollective(World(), {.count = count, .root = count});
}

TEST(Collectives, TakeEveryRoot) {
  for (int root = 0; root < World().size(); ++root) {
    const Case c = {.count = root % 2 == 0 ? 5 : 40 * kKiB, .root = root};
    Check(World(), {kBroadcast, kReduce, kGather, kScatter}, c);
  }
}

// Small payloads travel with the header, larger ones in segments, and the largest in blocks.
TEST(Collectives, AllReduceOnBothSidesOfEachPowerOfTwo) {
  for (int64_t count = 16; count <= 256 * kKiB; count *= 2) {
    for (const int64_t more : {0, 1}) CheckAllReduce(World(), {.count = count + more});
  }
}

TEST(Collectives, CrossFromOneMessageToSegments) {
  for (const int64_t count : {kKiB + 1, 32 * kKiB, 32 * kKiB + 1, 300 * kKiB + 7}) {
    CheckEveryCollective(World(), {.count = count, .root = 1});
  }
}

TEST(Collectives, CrossFromOneBlockToSeveral) {
  const int64_t block = World().size() * kMiB;
  Check(World(), {kAllReduce, kReduce, kBroadcast}, {.count = block + 4099, .root = 2});
  CheckThoseWithParts(World(), {.count = kMiB + 5, .root = 2});
  CheckAllReduce(World(),
                 {.dtype = DType::kBFloat16, .op = ReduceOp::kAvg, .count = 2 * block + 3});
}

TEST(Collectives, ReduceEveryTypeWithEveryOp) {
  int turn = 0;
  for (const DType dtype : AllDTypes()) {
    for (const ReduceOp op : AllOps()) {
      if (!HasMeaning(op, dtype)) continue;
      const Case c = {.dtype = dtype, .op = op, .count = kPeriod, .root = ++turn};
      Check(World(), {kAllReduce, turn % 2 == 0 ? kReduce : kReduceScatter}, c);
    }
  }
}

TEST(Collectives, ReduceEveryTypeInSegments) {
  for (const DType dtype : AllDTypes()) {
    const ReduceOp op = HasMeaning(ReduceOp::kAvg, dtype) ? ReduceOp::kAvg : ReduceOp::kSum;
    CheckAllReduce(World(), {.dtype = dtype, .op = op, .count = 70'001});
  }
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
    Check(World(), {kReduce, kReduceScatter}, {.dtype = dtype, .count = 70'001, .root = 1});
  }
}

TEST(Collectives, MoveTheSmallestAndLargestElements) {
  for (const DType dtype : {DType::kInt8, DType::kComplex128}) {
    CheckEveryCollective(World(), {.dtype = dtype, .count = 4099, .root = 3});
  }
}

TEST(Collectives, TakePartsInEveryForm) {
  for (const Form form : {Form::kSeparate, Form::kUneven, Form::kInPlace}) {
    for (const int64_t count : {int64_t{7}, 100 * kKiB + 1}) {
      CheckThoseWithParts(World(), {.count = count, .form = form, .root = 1});
    }
  }
}

TEST(Collectives, TakeStridedAndSharedMemory) {
  for (const Layout layout : {Layout::kStrided, Layout::kShared, Layout::kVaried}) {
    CheckEveryCollective(World(), {.count = 3, .layout = layout, .form = Form::kInPlace});
    CheckEveryCollective(World(), {.count = 70 * kKiB + 1, .layout = layout, .root = 1});
  }
  CheckThoseWithParts(World(), {.layout = Layout::kVaried, .form = Form::kUneven});
}

TEST(Collectives, ReduceLargeSharedBuffers) {
  for (const DType dtype : {DType::kFloat32, DType::kBFloat16}) {
    CheckAllReduce(World(), {dtype, ReduceOp::kAvg, 3 * kMiB + 1, Layout::kShared});
  }
}

}  // namespace

void CheckAllReduce(Group& group, const Case& c) { Check(group, {kAllReduce}, c); }

void CheckEveryCollective(Group& group, const Case& c) {
  Check(group, {kAllReduce, kReduce, kBroadcast}, c);
  CheckThoseWithParts(group, c);
}

}  // namespace ringmend::test
