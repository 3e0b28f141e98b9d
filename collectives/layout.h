// Where the elements of a strided tensor are. Offsets count bytes as if it were dense.
#pragma once

#include <cstddef>
#include <cstdint>

#include "collectives/link.h"
#include "ringmend/tensor.h"

namespace ringmend {

// Whether it is row-major without gaps.
bool IsDense(const Tensor& tensor);

std::byte* AddressOf(const Tensor& tensor, size_t offset);

// These copy whole elements, out of and into the tensor.
void Pack(const Tensor& tensor, size_t offset, MutableBytes to);
void Unpack(const Tensor& tensor, size_t offset, Bytes from);

// The rest are for tensors with at least one element.
struct Footprint {
  uintptr_t begin = 0;
  uintptr_t end = 0;
};
Footprint FootprintOf(const Tensor& tensor);

// Whether two elements may share memory. It errs towards yes.
bool OverlapsItself(const Tensor& tensor);

// Whether two tensors lie in each other's gaps, as columns of one matrix do. It errs towards no.
bool Interleaved(const Tensor& a, const Tensor& b);

}  // namespace ringmend
