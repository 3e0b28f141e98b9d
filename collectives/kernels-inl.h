// The storage formats and lane-wise operations that kernels.cc builds its loops from. It is
// included once for each instruction set, which is why its guard toggles.
#if defined(RINGMEND_KERNELS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef RINGMEND_KERNELS_INL_H
#undef RINGMEND_KERNELS_INL_H
#else
#define RINGMEND_KERNELS_INL_H
#endif

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>

#include "hwy/highway.h"

HWY_BEFORE_NAMESPACE();
namespace ringmend::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// Reads element `i` of an array that need not be aligned.
template <typename T>
HWY_INLINE T Read(const void* array, size_t i) {
  T value;
  std::memcpy(&value, static_cast<const char*>(array) + i * sizeof(T), sizeof(T));
  return value;
}

template <typename T>
HWY_INLINE void Write(T value, void* array, size_t i) {
  std::memcpy(static_cast<char*>(array) + i * sizeof(T), &value, sizeof(T));
}

// Turns every NaN into the one positive quiet NaN, so that all ranks get the same bits. The payload
// and sign of a computed NaN depend on the processor and on the compiler's operand order.
template <class D>
HWY_INLINE hn::Vec<D> Canonical(D d, hn::Vec<D> v) {
  using T = hn::TFromD<D>;
  if constexpr (hwy::IsFloat<T>()) {
    return hn::IfThenElse(hn::IsNaN(v), hn::Set(d, std::numeric_limits<T>::quiet_NaN()), v);
  } else {
    return v;
  }
}

// A format keeps `Stored` elements in memory and computes on SIMD lanes of type `Lane`. Values must
// pass through Canonical before Store.

template <typename T>
struct Plain {
  using Stored = T;
  using Lane = T;

  template <class D>
  static HWY_INLINE hn::Vec<D> Load(D d, const T* from) {
    return hn::LoadU(d, from);
  }
  template <class D>
  static HWY_INLINE void Store(D d, hn::Vec<D> v, T* to) {
    hn::StoreU(v, d, to);
  }
};

// Any byte but zero is true.
struct Bool : Plain<uint8_t> {
  template <class D>
  static HWY_INLINE hn::Vec<D> Load(D d, const uint8_t* from) {
    return hn::Min(hn::LoadU(d, from), hn::Set(d, 1));
  }
};

// Moves the bits of a 16-bit float to and from the low half of a 32-bit lane.
struct HalfBits {
  using Stored = uint16_t;
  using Lane = float;

  template <class DU>
  static HWY_INLINE hn::Vec<DU> LoadBits(DU du, const uint16_t* from) {
    return hn::PromoteTo(du, hn::LoadU(hn::Rebind<uint16_t, DU>(), from));
  }
  template <class DU>
  static HWY_INLINE void StoreBits(DU /*du*/, hn::Vec<DU> bits, uint16_t* to) {
    const hn::Rebind<uint16_t, DU> d16;
    hn::StoreU(hn::TruncateTo(d16, bits), d16, to);
  }
  // Drops the low bits, rounding to nearest even. A carry moves on into the exponent.
  template <int kBits, class DU>
  static HWY_INLINE hn::Vec<DU> RoundOff(DU du, hn::Vec<DU> bits) {
    const auto odd = hn::And(hn::ShiftRight<kBits>(bits), hn::Set(du, 1));
    const auto just_under_half = hn::Set(du, (1U << (kBits - 1)) - 1);
    return hn::ShiftRight<kBits>(hn::Add(hn::Add(bits, just_under_half), odd));
  }
};

// Converts by hand, because Highway 1.0 truncates instead of rounding when it narrows to bfloat16.
struct BFloat16 : HalfBits {
  template <class D>
  static HWY_INLINE hn::Vec<D> Load(D d, const uint16_t* from) {
    return hn::BitCast(d, hn::ShiftLeft<16>(LoadBits(hn::RebindToUnsigned<D>(), from)));
  }
  template <class D>
  static HWY_INLINE void Store(D /*d*/, hn::Vec<D> v, uint16_t* to) {
    const hn::RebindToUnsigned<D> du;
    StoreBits(du, RoundOff<16>(du, hn::BitCast(du, v)), to);
  }
};

#if HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2 && !defined(HWY_DISABLE_F16C)

struct Float16 {
  using Stored = hwy::float16_t;
  using Lane = float;

  template <class D>
  static HWY_INLINE hn::Vec<D> Load(D d, const Stored* from) {
    return hn::PromoteTo(d, hn::LoadU(hn::Rebind<Stored, D>(), from));
  }
  template <class D>
  static HWY_INLINE void Store(D /*d*/, hn::Vec<D> v, Stored* to) {
    const hn::Rebind<Stored, D> d16;
    hn::StoreU(hn::DemoteTo(d16, v), d16, to);
  }
};

#else

// Converts by hand, because without F16C instructions Highway 1.0 truncates instead of rounding,
// and handles neither infinity nor NaN.
struct Float16 : HalfBits {
  static constexpr uint32_t kSign = 0x8000;
  static constexpr uint32_t kInfinity = 0x7C00;
  static constexpr uint32_t kQuietNaN = 0x7E00;
  static constexpr uint32_t kSmallestNormal = 0x0400;
  static constexpr int kExtraBits = 13;                  // By which float32's mantissa is longer.
  static constexpr uint32_t kRebias = (127 - 15) << 23;  // The difference of the exponent biases.
  // The last place of 0.5f is worth as much as that of a subnormal float16, so adding a tiny
  // number to it rounds that number and leaves its float16 bits in the mantissa.
  static constexpr float kSubnormalCarrier = 0.5F;

  template <class D>
  static HWY_INLINE hn::Vec<D> Load(D d, const uint16_t* from) {
    const hn::RebindToUnsigned<D> du;
    const auto bits = LoadBits(du, from);
    const auto sign = hn::And(bits, hn::Set(du, kSign));
    const auto magnitude = hn::Xor(bits, sign);

    const auto carrier = hn::Set(d, kSubnormalCarrier);
    const auto subnormal = hn::Sub(hn::Or(carrier, hn::BitCast(d, magnitude)), carrier);
    const auto bias = hn::IfThenElse(hn::Lt(magnitude, hn::Set(du, kInfinity)),
                                     hn::Set(du, kRebias), hn::Set(du, 2 * kRebias));
    const auto wide =
        hn::IfThenElse(hn::Lt(magnitude, hn::Set(du, kSmallestNormal)), hn::BitCast(du, subnormal),
                       hn::Add(hn::ShiftLeft<kExtraBits>(magnitude), bias));
    return hn::BitCast(d, hn::Or(wide, hn::ShiftLeft<16>(sign)));
  }

  template <class D>
  static HWY_INLINE void Store(D d, hn::Vec<D> v, uint16_t* to) {
    const hn::RebindToUnsigned<D> du;
    const auto sign = hn::And(hn::ShiftRight<16>(hn::BitCast(du, v)), hn::Set(du, kSign));
    const auto magnitude = hn::BitCast(du, hn::Abs(v));

    const auto carrier = hn::Set(d, kSubnormalCarrier);
    const auto subnormal = hn::BitCast(du, hn::Xor(hn::Add(hn::Abs(v), carrier), carrier));
    const auto normal = hn::Min(RoundOff<kExtraBits>(du, hn::Sub(magnitude, hn::Set(du, kRebias))),
                                hn::Set(du, kInfinity));
    const auto tiny = hn::Lt(magnitude, hn::Set(du, (kSmallestNormal << kExtraBits) + kRebias));
    const auto number = hn::Or(hn::IfThenElse(tiny, subnormal, normal), sign);
    StoreBits(du, hn::IfThenElse(hn::RebindMask(du, hn::IsNaN(v)), hn::Set(du, kQuietNaN), number),
              to);
  }
};

#endif

// Operations are structs because a lambda would not be compiled for the instruction set.
#define RINGMEND_LANEWISE(Name, expression)                                          \
  struct Name {                                                                      \
    template <class D, class V>                                                      \
    HWY_INLINE V operator()([[maybe_unused]] D d, V a, [[maybe_unused]] V b) const { \
      return expression;                                                             \
    }                                                                                \
  }
RINGMEND_LANEWISE(First, a);
RINGMEND_LANEWISE(Sum, hn::Add(a, b));
RINGMEND_LANEWISE(Product, hn::Mul(a, b));
RINGMEND_LANEWISE(BitAnd, hn::And(a, b));
RINGMEND_LANEWISE(BitOr, hn::Or(a, b));
RINGMEND_LANEWISE(BitXor, hn::Xor(a, b));
#undef RINGMEND_LANEWISE

struct Average {
  int divisor;

  template <class D, class V>
  HWY_INLINE V operator()(D d, V a, V b) const {
    return hn::Div(hn::Add(a, b), hn::Set(d, static_cast<hn::TFromD<D>>(divisor)));
  }
};

// For floats these are IEEE 754's minimum and maximum: NaN propagates, and -0 is less than +0.
// Processors' min and max instructions differ on both points, so only comparisons are used. If
// neither operand is less, or-ing them keeps a NaN a NaN and picks -0 over +0.
struct Minimum {
  template <class D, class V>
  HWY_INLINE V operator()(D /*d*/, V a, V b) const {
    if constexpr (hwy::IsFloat<hn::TFromD<D>>()) {
      return hn::IfThenElse(hn::Lt(a, b), a, hn::IfThenElse(hn::Lt(b, a), b, hn::Or(a, b)));
    } else {
      return hn::Min(a, b);
    }
  }
};

struct Maximum {
  template <class D, class V>
  HWY_INLINE V operator()(D d, V a, V b) const {
    if constexpr (hwy::IsFloat<hn::TFromD<D>>()) {
      return hn::Neg(Minimum()(d, hn::Neg(a), hn::Neg(b)));
    } else {
      return hn::Max(a, b);
    }
  }
};

}  // namespace ringmend::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
