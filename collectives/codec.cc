#include "collectives/codec.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "collectives/kernels.h"

// As in kernels.cc, Highway compiles this file once for each instruction set.
#define HWY_DISABLED_TARGETS (HWY_SSSE3 | HWY_SSE4 | HWY_AVX3_DL)
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "collectives/codec.cc"
#include "hwy/foreach_target.h"  // Must come before highway.h.
#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace ringmend::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using Limits = std::numeric_limits<float>;

constexpr int32_t kMagnitudeBits = 0x7fffffff;
constexpr int32_t kInfinityBits = 0x7f800000;

// A code is a multiple of the scale from -kLargest to kLargest, plus kZero. That leaves code 0,
// which is NaN. In a block with a negated scale, the two extreme multiples are the infinities.
template <int kBits, size_t kElements>
struct IntegerFormat {
  static constexpr size_t kCount = kElements;
  static constexpr int kZero = 1 << (kBits - 1);
  static constexpr int kLargest = kZero - 1;
  static constexpr size_t kCodeBytes = kCount * kBits / 8;
  static constexpr size_t kBytes = sizeof(float) + kCodeBytes;
  using Codes = std::array<uint8_t, kCount>;

  // With 4 bits, the block's second half is in the high bits of the bytes.
  static HWY_INLINE void Pack(const Codes& codes, std::byte* out) {
    for (size_t i = 0; i < kCodeBytes; ++i) {
      out[i] =
          static_cast<std::byte>(kBits == 8 ? codes[i] : codes[i] | codes[i + kCount / 2] << 4);
    }
  }
  static HWY_INLINE void Unpack(const std::byte* in, Codes& codes) {
    std::memcpy(codes.data(), in, kCodeBytes);
    for (size_t i = 0; kBits == 4 && i < kCodeBytes; ++i) {
      codes[i + kCount / 2] = codes[i] >> 4;
      codes[i] &= 0xf;
    }
  }
};
using Int8 = IntegerFormat<8, 128>;
using Int4 = IntegerFormat<4, 64>;
static_assert(kCodecAlignment % Int8::kCount == 0 && kCodecAlignment % Int4::kCount == 0);

// It is normal, and small enough that no multiple of it overflows.
float ScaleFor(float largest_magnitude, int largest_multiple) {
  const auto multiple = static_cast<float>(largest_multiple);
  const float most = Limits::max() / multiple * (1 - 2 * Limits::epsilon());
  return std::clamp(largest_magnitude / multiple, Limits::min(), most);
}

template <class F>
float QuantizeNonFinite(const float* in, typename F::Codes& codes) {
  float largest = 0;
  for (size_t i = 0; i < F::kCount; ++i) {
    if (std::isfinite(in[i])) largest = std::max(largest, std::abs(in[i]));
  }
  const float scale = ScaleFor(largest, F::kLargest - 1);
  for (size_t i = 0; i < F::kCount; ++i) {
    const float multiple = std::isinf(in[i]) ? std::copysign(float{F::kLargest}, in[i])
                                             : std::nearbyint(in[i] / scale);
    codes[i] = std::isnan(in[i]) ? 0 : static_cast<uint8_t>(multiple + F::kZero);
  }
  return -scale;
}

// Returns the scale.
template <class F>
HWY_INLINE float Quantize(const float* in, typename F::Codes& codes) {
  const hn::CappedTag<float, 16> d;
  const hn::RebindToSigned<decltype(d)> di;
  const hn::Rebind<uint8_t, decltype(d)> d8;
  // Magnitudes have the order of their bits, in which NaN is above infinity.
  auto most = hn::Zero(di);
  for (size_t i = 0; i < F::kCount; i += hn::Lanes(d)) {
    most =
        hn::Max(most, hn::And(hn::BitCast(di, hn::LoadU(d, in + i)), hn::Set(di, kMagnitudeBits)));
  }
  const int32_t bits = hn::GetLane(hn::MaxOfLanes(di, most));
  if (bits >= kInfinityBits) return QuantizeNonFinite<F>(in, codes);
  const float scale = ScaleFor(std::bit_cast<float>(bits), F::kLargest);
  // A sum with this has no bits left for a fraction, so adding it rounds to nearest even.
  const auto rounder = hn::Set(d, 0x1.8p23F);
  const auto offset = hn::Sub(hn::BitCast(di, rounder), hn::Set(di, F::kZero));
  for (size_t i = 0; i < F::kCount; i += hn::Lanes(d)) {
    const auto rounded = hn::Add(hn::Div(hn::LoadU(d, in + i), hn::Set(d, scale)), rounder);
    hn::StoreU(hn::DemoteTo(d8, hn::Sub(hn::BitCast(di, rounded), offset)), d8, codes.data() + i);
  }
  return scale;
}

template <class F>
HWY_INLINE void EncodeBlock(const float* in, std::byte* out) {
  typename F::Codes codes;
  const float scale = Quantize<F>(in, codes);
  std::memcpy(out, &scale, sizeof scale);
  F::Pack(codes, out + sizeof scale);
}

template <class F>
HWY_INLINE void DecodeBlock(const std::byte* in, float* out) {
  const hn::CappedTag<float, 16> d;
  const hn::RebindToSigned<decltype(d)> di;
  const hn::Rebind<uint8_t, decltype(d)> d8;
  float scale = 0;
  std::memcpy(&scale, in, sizeof scale);
  typename F::Codes codes;
  F::Unpack(in + sizeof scale, codes);
  for (size_t i = 0; i < F::kCount; i += hn::Lanes(d)) {
    const auto multiple =
        hn::Sub(hn::PromoteTo(di, hn::LoadU(d8, codes.data() + i)), hn::Set(di, F::kZero));
    hn::StoreU(hn::Mul(hn::ConvertTo(d, multiple), hn::Set(d, std::abs(scale))), d, out + i);
  }
  for (size_t i = 0; scale < 0 && i < F::kCount; ++i) {
    if (codes[i] == 0) out[i] = Limits::quiet_NaN();
    if (codes[i] == F::kZero + F::kLargest) out[i] = Limits::infinity();
    if (codes[i] == F::kZero - F::kLargest) out[i] = -Limits::infinity();
  }
}

template <class F>
void EncodeBlocks(const float* in, size_t count, std::byte* out) {
  for (; count >= F::kCount; count -= F::kCount, in += F::kCount, out += F::kBytes) {
    EncodeBlock<F>(in, out);
  }
  if (count == 0) return;
  std::array<float, F::kCount> padded{};
  std::copy_n(in, count, padded.begin());
  EncodeBlock<F>(padded.data(), out);
}

template <class F>
void DecodeBlocks(const std::byte* in, size_t count, float* out) {
  for (; count >= F::kCount; count -= F::kCount, in += F::kBytes, out += F::kCount) {
    DecodeBlock<F>(in, out);
  }
  if (count == 0) return;
  std::array<float, F::kCount> padded;
  DecodeBlock<F>(in, padded.data());
  std::copy_n(padded.begin(), count, out);
}

size_t SizeOfIntegers(Compression format, size_t count) {
  return format == Compression::kInt8 ? (count + Int8::kCount - 1) / Int8::kCount * Int8::kBytes
                                      : (count + Int4::kCount - 1) / Int4::kCount * Int4::kBytes;
}

void EncodeIntegers(Compression format, const float* in, size_t count, std::byte* out) {
  (format == Compression::kInt8 ? EncodeBlocks<Int8> : EncodeBlocks<Int4>)(in, count, out);
}

void DecodeIntegers(Compression format, const std::byte* in, size_t count, float* out) {
  (format == Compression::kInt8 ? DecodeBlocks<Int8> : DecodeBlocks<Int4>)(in, count, out);
}

}  // namespace
}  // namespace ringmend::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ringmend {
namespace {

constexpr std::array<absl::string_view, kCompressionCount> kFormatNames = {"none", "bfloat16",
                                                                           "int8", "int4"};
// An element is encoded twice, and each time misses by at most half a step: 1/256, 1/254 and 1/14
// of the largest magnitude. The rest is for the rounding of float32.
constexpr std::array<double, kCompressionCount> kErrorBounds = {0, 1 / 127.0, 1 / 126.0, 1 / 6.9};

}  // namespace

HWY_EXPORT(SizeOfIntegers);
HWY_EXPORT(EncodeIntegers);
HWY_EXPORT(DecodeIntegers);

absl::string_view NameOf(Compression format) { return kFormatNames[static_cast<size_t>(format)]; }

absl::StatusOr<Compression> ParseCompression(absl::string_view name) {
  const auto* found = std::find(kFormatNames.begin() + 1, kFormatNames.end(), name);
  if (found != kFormatNames.end()) return static_cast<Compression>(found - kFormatNames.begin());
  return absl::InvalidArgumentError(absl::StrCat("unknown compression \"", absl::CEscape(name),
                                                 "\"; use one of bfloat16, int8, int4"));
}

double ErrorBoundOf(Compression format) { return kErrorBounds[static_cast<size_t>(format)]; }

size_t EncodedSize(Compression format, size_t count) {
  if (format == Compression::kBFloat16) return count * sizeof(uint16_t);
  return HWY_DYNAMIC_DISPATCH(SizeOfIntegers)(format, count);
}

void Encode(Compression format, const float* in, size_t count, std::byte* out) {
  if (format == Compression::kBFloat16) return Narrow(DType::kBFloat16, in, out, count);
  HWY_DYNAMIC_DISPATCH(EncodeIntegers)(format, in, count, out);
}

void Decode(Compression format, const std::byte* in, size_t count, float* out) {
  if (format == Compression::kBFloat16) return Widen(DType::kBFloat16, in, out, count);
  HWY_DYNAMIC_DISPATCH(DecodeIntegers)(format, in, count, out);
}

}  // namespace ringmend
#endif  // HWY_ONCE
