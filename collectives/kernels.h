// Element-wise arithmetic, in the widest instructions that the processor has. Every instruction set
// gives the same bits. Pointers need no alignment, not even to an element.
#pragma once

#include <cstddef>

#include "ringmend/tensor.h"

namespace ringmend {

// One step of a reduction over several ranks. Between the first step and the last, values are of
// AccumulatorOf(dtype), so that 16-bit floats are rounded once.
struct Reduction {
  DType dtype = DType::kFloat32;
  ReduceOp op = ReduceOp::kSum;  // CheckDefined(op, dtype) holds.
  bool first = true;             // `partial` is of `dtype`, not of the accumulator type.
  bool last = true;              // So is `out`.
  int divisor = 1;               // What the last step of `avg` divides by.
};

// out[i] = partial[i] op own[i], where `own` is always of `dtype`. `out` may be exactly an input
// that has its type, and otherwise overlaps neither.
void Combine(const Reduction& reduction, const void* partial, const void* own, void* out,
             size_t count);

// Between a 16-bit float type and float32. Narrow rounds to nearest even.
void Widen(DType dtype, const void* in, void* out, size_t count);
void Narrow(DType dtype, const void* in, void* out, size_t count);

}  // namespace ringmend
