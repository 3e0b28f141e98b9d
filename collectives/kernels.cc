#include "collectives/kernels.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>

// Highway compiles this file once for each instruction set. Processors with AVX2 or better get
// vectors; the sets between that and the baseline are too rare to be worth their compile time.
#define HWY_DISABLED_TARGETS (HWY_SSSE3 | HWY_SSE4 | HWY_AVX3_DL)
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "collectives/kernels.cc"
#include "hwy/foreach_target.h"  // Must come before highway.h.
#include "hwy/highway.h"

// Must come after highway.h.
#include "collectives/kernels-inl.h"
#include "hwy/cache_control.h"

HWY_BEFORE_NAMESPACE();
namespace ringmend::HWY_NAMESPACE {
namespace {

struct Operands {
  const void* partial;
  const void* own;
  void* out;
  size_t count;
};

// Computes one vector of `d`. P, O and R are the formats of the partial result, this rank's own
// input and the result.
template <class P, class O, class R, class D, class Op>
HWY_INLINE void Step(D d, Op op, const typename P::Stored* partial, const typename O::Stored* own,
                     typename R::Stored* out) {
  R::Store(d, Canonical(d, op(d, P::Load(d, partial), O::Load(d, own))), out);
}

template <class P, class O = P, class R = P, class Op>
HWY_NOINLINE void Map(Op op, const Operands& x) {
  const auto* partial = static_cast<const typename P::Stored*>(x.partial);
  const auto* own = static_cast<const typename O::Stored*>(x.own);
  auto* out = static_cast<typename R::Stored*>(x.out);
  const size_t count = x.count;

  const hn::ScalableTag<typename O::Lane> d;
  const size_t lanes = hn::Lanes(d);
  size_t i = 0;
  if (lanes > 1) {
    for (; i + lanes <= count; i += lanes) Step<P, O, R>(d, op, partial + i, own + i, out + i);
  }
  // The remaining elements run the same code on a one-lane vector. One-lane loads assume an aligned
  // element, so each is first copied to a local variable.
  for (; i < count; ++i) {
    const auto a = Read<typename P::Stored>(x.partial, i);
    const auto b = Read<typename O::Stored>(x.own, i);
    typename R::Stored result;
    Step<P, O, R>(hn::CappedTag<typename O::Lane, 1>(), op, &a, &b, &result);
    Write(result, x.out, i);
  }
}

template <class P, class O = P, class R = P>
void CombineFloats(const Reduction& reduction, const Operands& x) {
  switch (reduction.op) {
    case ReduceOp::kProd:
      return Map<P, O, R>(Product(), x);
    case ReduceOp::kMin:
      return Map<P, O, R>(Minimum(), x);
    case ReduceOp::kMax:
      return Map<P, O, R>(Maximum(), x);
    case ReduceOp::kAvg:
      if (reduction.last) return Map<P, O, R>(Average{reduction.divisor}, x);
      [[fallthrough]];
    default:
      return Map<P, O, R>(Sum(), x);
  }
}

template <class Half>
void CombineHalves(const Reduction& reduction, const Operands& x) {
  using Wide = Plain<float>;
  if (reduction.first) {
    return reduction.last ? CombineFloats<Half, Half, Half>(reduction, x)
                          : CombineFloats<Half, Half, Wide>(reduction, x);
  }
  return reduction.last ? CombineFloats<Wide, Half, Half>(reduction, x)
                        : CombineFloats<Wide, Half, Wide>(reduction, x);
}

template <typename T>
void CombineComplex(const Reduction& reduction, const Operands& x) {
  if (reduction.op != ReduceOp::kProd) {
    return CombineFloats<Plain<T>>(reduction, {x.partial, x.own, x.out, 2 * x.count});
  }
  constexpr T kNaN = std::numeric_limits<T>::quiet_NaN();
  for (size_t i = 0; i < 2 * x.count; i += 2) {
    const T a = Read<T>(x.partial, i);
    const T b = Read<T>(x.partial, i + 1);
    const T c = Read<T>(x.own, i);
    const T d = Read<T>(x.own, i + 1);
    const T real = a * c - b * d;
    const T imaginary = a * d + b * c;
    Write(std::isnan(real) ? kNaN : real, x.out, i);
    Write(std::isnan(imaginary) ? kNaN : imaginary, x.out, i + 1);
  }
}

// A scalar loop, because Highway 1.0 cannot multiply integer lanes of every width.
template <typename T>
void MultiplyIntegers(const Operands& x) {
  for (size_t i = 0; i < x.count; ++i) {
    Write(static_cast<T>(uint64_t{Read<T>(x.partial, i)} * Read<T>(x.own, i)), x.out, i);
  }
}

// Only `min` and `max` depend on the sign. The other ops use unsigned arithmetic, which wraps
// around on overflow.
template <typename T>
void CombineIntegers(ReduceOp op, const Operands& x) {
  using Unsigned = hwy::MakeUnsigned<T>;
  const Operands bytes = {x.partial, x.own, x.out, x.count * sizeof(T)};
  switch (op) {
    case ReduceOp::kProd:
      return MultiplyIntegers<Unsigned>(x);
    case ReduceOp::kMin:
      return Map<Plain<T>>(Minimum(), x);
    case ReduceOp::kMax:
      return Map<Plain<T>>(Maximum(), x);
    case ReduceOp::kBAnd:
      return Map<Plain<uint8_t>>(BitAnd(), bytes);
    case ReduceOp::kBOr:
      return Map<Plain<uint8_t>>(BitOr(), bytes);
    case ReduceOp::kBXor:
      return Map<Plain<uint8_t>>(BitXor(), bytes);
    default:
      return Map<Plain<Unsigned>>(Sum(), x);
  }
}

void CombineBools(ReduceOp op, const Operands& x) {
  switch (op) {
    case ReduceOp::kProd:
    case ReduceOp::kMin:
    case ReduceOp::kBAnd:
      return Map<Bool>(BitAnd(), x);
    case ReduceOp::kBXor:
      return Map<Bool>(BitXor(), x);
    default:
      return Map<Bool>(BitOr(), x);
  }
}

void CombineVectors(const Reduction& reduction, const void* partial, const void* own, void* out,
                    size_t count) {
  const Operands x = {partial, own, out, count};
  switch (reduction.dtype) {
    case DType::kBool:
      return CombineBools(reduction.op, x);
    case DType::kInt8:
      return CombineIntegers<int8_t>(reduction.op, x);
    case DType::kUInt8:
      return CombineIntegers<uint8_t>(reduction.op, x);
    case DType::kInt16:
      return CombineIntegers<int16_t>(reduction.op, x);
    case DType::kUInt16:
      return CombineIntegers<uint16_t>(reduction.op, x);
    case DType::kInt32:
      return CombineIntegers<int32_t>(reduction.op, x);
    case DType::kUInt32:
      return CombineIntegers<uint32_t>(reduction.op, x);
    case DType::kInt64:
      return CombineIntegers<int64_t>(reduction.op, x);
    case DType::kUInt64:
      return CombineIntegers<uint64_t>(reduction.op, x);
    case DType::kFloat16:
      return CombineHalves<Float16>(reduction, x);
    case DType::kBFloat16:
      return CombineHalves<BFloat16>(reduction, x);
    case DType::kFloat32:
      return CombineFloats<Plain<float>>(reduction, x);
    case DType::kFloat64:
      return CombineFloats<Plain<double>>(reduction, x);
    case DType::kComplex64:
      return CombineComplex<float>(reduction, x);
    case DType::kComplex128:
      return CombineComplex<double>(reduction, x);
    case DType::kFloat8E4M3:
    case DType::kFloat8E5M2:
      return;  // CheckCall refuses them.
  }
}

void WidenVectors(DType dtype, const void* in, void* out, size_t count) {
  const Operands x = {in, in, out, count};
  if (dtype == DType::kFloat16) return Map<Float16, Float16, Plain<float>>(First(), x);
  Map<BFloat16, BFloat16, Plain<float>>(First(), x);
}

void NarrowVectors(DType dtype, const void* in, void* out, size_t count) {
  const Operands x = {in, in, out, count};
  if (dtype == DType::kFloat16) return Map<Plain<float>, Plain<float>, Float16>(First(), x);
  Map<Plain<float>, Plain<float>, BFloat16>(First(), x);
}

void StreamVectors(const std::byte* from, std::byte* to, size_t size) {
  const hn::ScalableTag<uint8_t> d;
  const size_t lanes = hn::Lanes(d);
  // A non-temporal store must be aligned.
  size_t i = std::min(size, -reinterpret_cast<uintptr_t>(to) % lanes);
  std::memcpy(to, from, i);
  for (; lanes > 1 && i + lanes <= size; i += lanes) {
    hn::Stream(hn::LoadU(d, reinterpret_cast<const uint8_t*>(from) + i), d,
               reinterpret_cast<uint8_t*>(to) + i);
  }
  std::memcpy(to + i, from + i, size - i);
}

}  // namespace
}  // namespace ringmend::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace ringmend {

HWY_EXPORT(CombineVectors);
HWY_EXPORT(WidenVectors);
HWY_EXPORT(NarrowVectors);
HWY_EXPORT(StreamVectors);

void Combine(const Reduction& reduction, const void* partial, const void* own, void* out,
             size_t count) {
  HWY_DYNAMIC_DISPATCH(CombineVectors)(reduction, partial, own, out, count);
}

void Widen(DType dtype, const void* in, void* out, size_t count) {
  HWY_DYNAMIC_DISPATCH(WidenVectors)(dtype, in, out, count);
}

void Narrow(DType dtype, const void* in, void* out, size_t count) {
  HWY_DYNAMIC_DISPATCH(NarrowVectors)(dtype, in, out, count);
}

void CopyPastCache(Bytes from, std::byte* to) {
  if (!from.empty()) HWY_DYNAMIC_DISPATCH(StreamVectors)(from.data(), to, from.size());
}

void FinishCopiesPastCache() { hwy::FlushStream(); }

}  // namespace ringmend
#endif  // HWY_ONCE
