// Address arithmetic and copies for strided tensors. Offsets count bytes as if the tensor were
// dense.
#pragma once

#include <cstddef>
#include <cstdint>

#include "collectives/base/bytes.h"
#include "ringmend/tensor.h"

namespace ringmend {

// Whether the tensor is row-major without gaps.
bool HasDenseStrides(const Tensor& tensor);
inline bool IsDense(const Tensor& tensor) {
  return tensor.strides.empty() || HasDenseStrides(tensor);
}

std::byte* AddressOf(const Tensor& tensor, size_t offset);

// Pack copies whole elements out of the tensor, and Unpack copies them into it.
void Pack(const Tensor& tensor, size_t offset, MutableBytes to);
void Unpack(const Tensor& tensor, size_t offset, Bytes from);

// The range of addresses that a tensor spans. This and the functions below require a tensor with at
// least one element.
struct Footprint {
  uintptr_t begin = 0;
  uintptr_t end = 0;
};
Footprint FootprintOf(const Tensor& tensor);

// Whether two elements may share memory. It can give false positives, but no false negatives.
bool OverlapsItself(const Tensor& tensor);

// Whether two tensors lie in each other's gaps, as columns of one matrix do. It can give false
// negatives, but no false positives.
bool Interleaved(const Tensor& a, const Tensor& b);

}  // namespace ringmend
