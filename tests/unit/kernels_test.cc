// Checks that the kernels, on every instruction set that this processor has, give the same bits as
// a scalar reference.
#include "collectives/kernels.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <random>
#include <string>
#include <vector>

#include "collectives/types.h"
#include "gtest/gtest.h"
#include "hwy/targets.h"

namespace ringmend {
namespace {

using RawBytes = std::vector<uint8_t>;

constexpr uint64_t kSeed = 20240607;
constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

template <typename T>
T Get(const uint8_t* from, size_t size = sizeof(T)) {
  T value{};
  std::memcpy(&value, from, size);
  return value;
}

template <typename T>
void Put(T value, uint8_t* to, size_t size = sizeof(T)) {
  std::memcpy(to, &value, size);
}

// A 16-bit float by its definition, with none of the kernels' bit tricks.
struct Half {
  explicit Half(DType dtype)
      : mantissa_bits(dtype == DType::kFloat16 ? 10 : 7),
        bias(dtype == DType::kFloat16 ? 15 : 127),
        infinity((2 * bias + 1) << mantissa_bits) {}

  // Treats infinity's bits as the power of two after the largest number, as rounding does.
  double Magnitude(int bits) const {
    const int exponent = bits >> mantissa_bits;
    const int mantissa = bits % (1 << mantissa_bits) + (exponent > 0 ? 1 << mantissa_bits : 0);
    return std::ldexp(mantissa, std::max(exponent, 1) - bias - mantissa_bits);
  }

  double Decode(uint16_t bits) const {
    const int low = bits & 0x7FFF;
    if (low > infinity) return kNaN;
    return std::copysign(low == infinity ? kInfinity : Magnitude(low), bits == low ? 1 : -1);
  }

  uint16_t Encode(double value) const {
    if (std::isnan(value)) return infinity + (1 << (mantissa_bits - 1));
    int below = 0;
    for (int bit = 1 << 14; bit > 0; bit /= 2) {
      if (below + bit < infinity && Magnitude(below + bit) <= std::abs(value)) below += bit;
    }
    const double middle = (Magnitude(below) + Magnitude(below + 1)) / 2;
    const bool up = std::abs(value) > middle || (std::abs(value) == middle && below % 2 == 1);
    return below + (up ? 1 : 0) + (std::signbit(value) ? 0x8000 : 0);
  }

  int mantissa_bits;
  int bias;
  int infinity;
};

// The type of a real number, or of each half of a complex one.
DType PartOf(DType dtype) {
  if (dtype == DType::kComplex64) return DType::kFloat32;
  return dtype == DType::kComplex128 ? DType::kFloat64 : dtype;
}

double GetFloat(DType dtype, const uint8_t* from) {
  if (dtype == DType::kFloat32) return Get<float>(from);
  return dtype == DType::kFloat64 ? Get<double>(from) : Half(dtype).Decode(Get<uint16_t>(from));
}

void PutFloat(DType dtype, double value, uint8_t* to) {
  if (std::isnan(value)) value = kNaN;
  if (dtype == DType::kFloat32) return Put(static_cast<float>(value), to);
  return dtype == DType::kFloat64 ? Put(value, to) : Put(Half(dtype).Encode(value), to);
}

template <typename T>
T CombineReals(const Reduction& reduction, T a, T b) {
  if (std::isnan(a) || std::isnan(b)) return a + b;
  const bool a_is_less = a < b || (a == b && std::signbit(a));
  if (reduction.op == ReduceOp::kMin) return a_is_less ? a : b;
  if (reduction.op == ReduceOp::kMax) return a_is_less ? b : a;
  if (reduction.op == ReduceOp::kProd) return a * b;
  const bool divide = reduction.op == ReduceOp::kAvg && reduction.last;
  return (a + b) / static_cast<T>(divide ? reduction.divisor : 1);
}

DType PartialType(const Reduction& r) { return r.first ? r.dtype : AccumulatorOf(r.dtype); }
DType OutType(const Reduction& r) { return r.last ? r.dtype : AccumulatorOf(r.dtype); }

template <typename T>
void ReferenceFloat(const Reduction& r, const uint8_t* partial, const uint8_t* own, uint8_t* out) {
  const DType part = PartOf(r.dtype);
  const auto a = static_cast<T>(GetFloat(PartOf(PartialType(r)), partial));
  const auto c = static_cast<T>(GetFloat(part, own));
  if (part == r.dtype) return PutFloat(OutType(r), CombineReals(r, a, c), out);

  const T b = Get<T>(partial + sizeof(T));
  const T d = Get<T>(own + sizeof(T));
  // Volatile, so that each product is rounded before it is added.
  const volatile T ac = a * c, bd = b * d, ad = a * d, bc = b * c;
  const bool product = r.op == ReduceOp::kProd;
  PutFloat(part, product ? ac - bd : CombineReals(r, a, c), out);
  PutFloat(part, product ? ad + bc : CombineReals(r, b, d), out + sizeof(T));
}

uint64_t CombineIntegers(const Reduction& r, uint64_t a, uint64_t b) {
  if (r.dtype == DType::kBool) {
    a = a != 0 ? 1 : 0;
    b = b != 0 ? 1 : 0;
    if (r.op == ReduceOp::kSum) return a | b;
  }
  const uint64_t sign = NameOf(r.dtype)[0] == 'i' ? uint64_t{1} << (8 * SizeOf(r.dtype) - 1) : 0;
  const bool a_is_less = (a ^ sign) < (b ^ sign);
  const std::array<uint64_t, kReduceOpCount> by_op = {
      a + b, a * b, a_is_less ? a : b, a_is_less ? b : a, 0, a & b, a | b, a ^ b};
  return by_op[static_cast<size_t>(r.op)];
}

RawBytes Reference(const Reduction& r, const RawBytes& partials, const RawBytes& owns) {
  const size_t size = SizeOf(r.dtype);
  const size_t count = owns.size() / size;
  RawBytes outs(count * SizeOf(OutType(r)));
  for (size_t i = 0; i < count; ++i) {
    const uint8_t* partial = &partials[i * SizeOf(PartialType(r))];
    const uint8_t* own = &owns[i * size];
    uint8_t* out = &outs[i * SizeOf(OutType(r))];
    if (r.dtype <= DType::kUInt64) {
      Put(CombineIntegers(r, Get<uint64_t>(partial, size), Get<uint64_t>(own, size)), out, size);
    } else if (PartOf(r.dtype) == DType::kFloat64) {
      ReferenceFloat<double>(r, partial, own, out);
    } else {
      ReferenceFloat<float>(r, partial, own, out);
    }
  }
  return outs;
}

// A third each of random bits, edge cases, and numbers close enough to one another to round.
RawBytes RandomElements(DType dtype, size_t count, std::mt19937_64& random) {
  constexpr std::array kEdges = {0.0, -0.0, kInfinity, -kInfinity, kNaN, 65504.0, 6e-8, 1e-40};
  const size_t size = SizeOf(PartOf(dtype));
  RawBytes bytes(count * SizeOf(dtype));
  for (size_t at = 0; at < bytes.size(); at += size) {
    const uint64_t kind = random() % 3;
    if (kind == 0) {
      Put(random(), &bytes[at], size);
    } else if (dtype <= DType::kUInt64) {
      Put(random() % 3 - 1, &bytes[at], size);
    } else {
      const double ordinary = std::uniform_real_distribution(-4.0, 4.0)(random);
      PutFloat(PartOf(dtype), kind == 1 ? kEdges[random() % kEdges.size()] : ordinary, &bytes[at]);
    }
  }
  return bytes;
}

// `bytes` at an odd address. The block ends with them, so AddressSanitizer sees any overrun.
class Misaligned {
 public:
  explicit Misaligned(const RawBytes& bytes) : block_(bytes.size() + 1) {
    std::copy(bytes.begin(), bytes.end(), block_.begin() + 1);
  }
  uint8_t* data() { return block_.data() + 1; }
  RawBytes bytes() const { return {block_.begin() + 1, block_.end()}; }

 private:
  RawBytes block_;
};

void ExpectMatchesReference(const Reduction& r, size_t count, std::mt19937_64& random) {
  SCOPED_TRACE(testing::Message() << NameOf(r.op) << " of " << count << " " << NameOf(r.dtype)
                                  << ", first " << r.first << ", last " << r.last << ", seed "
                                  << kSeed);
  Misaligned partial(RandomElements(PartialType(r), count, random));
  Misaligned own(RandomElements(r.dtype, count, random));
  const RawBytes expected = Reference(r, partial.bytes(), own.bytes());

  Misaligned out(RawBytes(expected.size(), 0xA5));
  Combine(r, partial.data(), own.data(), out.data(), count);
  ASSERT_EQ(out.bytes(), expected);
  if (OutType(r) == PartialType(r)) {
    out = partial;
    Combine(r, out.data(), own.data(), out.data(), count);
    ASSERT_EQ(out.bytes(), expected) << "over the partial result";
  }
  if (OutType(r) == r.dtype) {
    Combine(r, partial.data(), own.data(), own.data(), count);
    ASSERT_EQ(own.bytes(), expected) << "over its own input";
  }
}

class KernelsTest : public testing::TestWithParam<int64_t> {
 protected:
  void SetUp() override { hwy::SetSupportedTargetsForTest(GetParam()); }
  void TearDown() override { hwy::SetSupportedTargetsForTest(0); }
};

TEST_P(KernelsTest, EveryTypeOpAndStepMatchesTheReference) {
  std::mt19937_64 random(kSeed);
  for (int dtype = 0; dtype < kDTypeCount; ++dtype) {
    for (int op = 0; op < kReduceOpCount; ++op) {
      for (int step = 0; step < 4; ++step) {
        const Reduction reduction = {static_cast<DType>(dtype), static_cast<ReduceOp>(op),
                                     step / 2 == 0, step % 2 == 0, 7};
        if (!CheckDefined(reduction.op, reduction.dtype).ok()) continue;
        for (const size_t count : {0, 1, 3, 64, 319}) {
          ASSERT_NO_FATAL_FAILURE(ExpectMatchesReference(reduction, count, random));
        }
      }
    }
  }
}

TEST_P(KernelsTest, WidensEvery16BitFloat) {
  std::vector<uint16_t> in(1 << 16);
  for (size_t i = 0; i < in.size(); ++i) in[i] = i;
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
    std::vector<uint32_t> out(in.size());
    Widen(dtype, in.data(), out.data(), in.size());
    for (const uint16_t bits : in) {
      ASSERT_EQ(out[bits], std::bit_cast<uint32_t>(static_cast<float>(Half(dtype).Decode(bits))))
          << NameOf(dtype) << " " << bits;
    }
  }
}

TEST_P(KernelsTest, NarrowsToNearestEvenAroundEveryMidpoint) {
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
    const Half half(dtype);
    for (int below = 0; below < half.infinity; ++below) {
      const auto middle =
          static_cast<float>((half.Magnitude(below) + half.Magnitude(below + 1)) / 2);
      std::array<float, 19> in;  // A vector and a tail.
      std::array<uint16_t, 19> expected, out;
      for (size_t i = 0; i < in.size(); ++i) {
        const int sign = i % 2;
        const int side = i % 3;
        in[i] = std::bit_cast<float>(std::bit_cast<int>(sign == 1 ? -middle : middle) + side - 1);
        expected[i] = (sign << 15) + below + (side == 1 ? below % 2 : side / 2);
      }
      Narrow(dtype, in.data(), out.data(), in.size());
      ASSERT_EQ(out, expected) << NameOf(dtype) << " around " << middle;
    }
  }
}

TEST_P(KernelsTest, NarrowingKeepsInfinityAndEveryNaN) {
  const std::array<uint32_t, 5> in = {0x7F800000, 0xFF800000, 0x7F800001, 0xFFFFFFFF, 0x7F7FFFFF};
  std::array<uint16_t, 5> out;
  Narrow(DType::kFloat16, in.data(), out.data(), in.size());
  EXPECT_EQ(out, (std::array<uint16_t, 5>{0x7C00, 0xFC00, 0x7E00, 0x7E00, 0x7C00}));
  Narrow(DType::kBFloat16, in.data(), out.data(), in.size());
  EXPECT_EQ(out, (std::array<uint16_t, 5>{0x7F80, 0xFF80, 0x7FC0, 0x7FC0, 0x7F80}));
}

TEST_P(KernelsTest, BFloat16IsRoundedOnceOverSeveralSteps) {
  const Half half(DType::kBFloat16);
  const uint16_t big = half.Encode(256);
  const uint16_t one = half.Encode(1);
  float partial = 0;
  uint16_t result = 0;
  Combine({DType::kBFloat16, ReduceOp::kSum, true, false}, &big, &one, &partial, 1);
  Combine({DType::kBFloat16, ReduceOp::kSum, false, false}, &partial, &one, &partial, 1);
  Combine({DType::kBFloat16, ReduceOp::kSum, false, true}, &partial, &one, &result, 1);
  EXPECT_EQ(half.Decode(result), 260);
}

TEST_P(KernelsTest, CopyPastCacheWritesExactlyItsRangeAtEveryAlignment) {
  for (const size_t size : {0, 1, 31, 32, 33, 4097}) {
    std::vector<std::byte> from(size);
    for (size_t i = 0; i < size; ++i) from[i] = static_cast<std::byte>(1 + i % 251);
    for (size_t offset = 0; offset <= 64; ++offset) {
      std::vector<std::byte> to(offset + size + 64);
      std::vector<std::byte> expected = to;
      std::ranges::copy(from, &expected[offset]);

      CopyPastCache(from, &to[offset]);
      FinishCopiesPastCache();
      ASSERT_TRUE(to == expected) << size << " bytes at an offset of " << offset;
    }
  }
}

// A target that the kernels leave out falls back to the baseline, which is thereby tested too.
INSTANTIATE_TEST_SUITE_P(Targets, KernelsTest,
                         testing::ValuesIn(hwy::SupportedAndGeneratedTargets()),
                         [](const auto& target) { return hwy::TargetName(target.param); });

}  // namespace
}  // namespace ringmend
