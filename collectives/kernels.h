// Element-wise arithmetic, in the widest instructions that the processor has. Every instruction set
// gives the same bits. Pointers need no alignment, not even to an element.
#pragma once

#include <cstddef>

#include "collectives/base/bytes.h"
#include "ringmend/tensor.h"

namespace ringmend {

// One step of a reduction over several ranks. Between the first step and the last, values are of
// AccumulatorOf(dtype), so that 16-bit floats are rounded once.
struct Reduction {
  DType dtype = DType::kFloat32;
  ReduceOp op = ReduceOp::kSum;  // CheckDefined(op, dtype) holds.
  bool first = true;             // `partial` is of `dtype`, not of the accumulator type.
  bool last = true;              // `out` is of `dtype`, not of the accumulator type.
  int divisor = 1;               // What the last step of `avg` divides by.
};

// out[i] = partial[i] op own[i], where `own` is always of `dtype`. `out` may be the same memory as
// an input of the same type, but must not overlap an input in any other way.
void Combine(const Reduction& reduction, const void* partial, const void* own, void* out,
             size_t count);

// Convert a 16-bit float type to float32, and back. Narrow rounds to nearest even.
void Widen(DType dtype, const void* in, void* out, size_t count);
void Narrow(DType dtype, const void* in, void* out, size_t count);

// Copies with non-temporal stores, which neither read the destination nor keep it in the cache.
// Another thread may read the copies only after FinishCopiesPastCache.
void CopyPastCache(Bytes from, std::byte* to);
void FinishCopiesPastCache();

}  // namespace ringmend
