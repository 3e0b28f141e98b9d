#include "collectives/layout.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "collectives/types.h"

namespace ringmend {
namespace {

// Calls `copy(address, done, size)` for each run of elements that are adjacent in memory.
template <typename Copy>
void ForEachRun(const Tensor& tensor, size_t offset, size_t size, Copy copy) {
  if (size == 0) return;
  if (IsDense(tensor)) return copy(static_cast<std::byte*>(tensor.data) + offset, 0, size);
  const size_t element = SizeOf(tensor.dtype);
  const size_t row = static_cast<size_t>(tensor.shape.back()) * element;
  const ptrdiff_t step = tensor.strides.back() * static_cast<ptrdiff_t>(element);
  for (size_t done = 0; done < size;) {
    std::byte* address = AddressOf(tensor, offset + done);
    const size_t end = std::min(size, done + row - (offset + done) % row);
    if (tensor.strides.back() == 1) {
      copy(address, done, end - done);
    } else {
      for (ptrdiff_t at = 0; done < end; done += element, at += step) {
        copy(address + at, done, element);
      }
    }
    done = end;
  }
}

// The absolute stride in bytes and the extent of each dimension whose extent is not 1, sorted by
// stride.
using Axes = absl::InlinedVector<std::pair<uint64_t, uint64_t>, 6>;

Axes AxesOf(const Tensor& tensor) {
  Axes axes;
  for (size_t axis = 0; axis < tensor.strides.size(); ++axis) {
    if (tensor.shape[axis] == 1) continue;
    axes.emplace_back(std::abs(tensor.strides[axis]) * SizeOf(tensor.dtype), tensor.shape[axis]);
  }
  std::ranges::sort(axes);
  return axes;
}

// How far the tensor reaches from its first byte, if addresses are taken modulo `period`.
uint64_t WidthModulo(const Tensor& tensor, uint64_t period) {
  if (tensor.strides.empty()) return BytesOf(tensor);
  uint64_t width = SizeOf(tensor.dtype);
  for (const auto& [stride, extent] : AxesOf(tensor)) {
    if (stride % period != 0) width += stride * (extent - 1);
  }
  return width;
}

}  // namespace

bool HasDenseStrides(const Tensor& tensor) {
  int64_t expected = 1;
  for (size_t axis = tensor.strides.size(); axis-- > 0;) {
    if (tensor.shape[axis] != 1 && tensor.strides[axis] != expected) return false;
    expected *= tensor.shape[axis];
  }
  return true;
}

std::byte* AddressOf(const Tensor& tensor, size_t offset) {
  auto* address = static_cast<std::byte*>(tensor.data);
  if (tensor.strides.empty()) return address + offset;
  const auto element = static_cast<int64_t>(SizeOf(tensor.dtype));
  int64_t rest = static_cast<int64_t>(offset) / element;
  for (size_t axis = tensor.shape.size(); rest > 0 && axis-- > 0; rest /= tensor.shape[axis]) {
    address += rest % tensor.shape[axis] * tensor.strides[axis] * element;
  }
  return address;
}

void Pack(const Tensor& tensor, size_t offset, MutableBytes to) {
  ForEachRun(tensor, offset, to.size(), [&](const std::byte* at, size_t done, size_t size) {
    CopyBytes({at, size}, to.data() + done);
  });
}

void Unpack(const Tensor& tensor, size_t offset, Bytes from) {
  ForEachRun(tensor, offset, from.size(), [&](std::byte* at, size_t done, size_t size) {
    CopyBytes(from.subspan(done, size), at);
  });
}

Footprint FootprintOf(const Tensor& tensor) {
  const auto start = reinterpret_cast<uintptr_t>(tensor.data);
  if (tensor.strides.empty()) return {start, start + BytesOf(tensor)};
  Footprint footprint{start, start + SizeOf(tensor.dtype)};
  for (size_t axis = 0; axis < tensor.shape.size(); ++axis) {
    const auto span = static_cast<uintptr_t>(tensor.strides[axis]) *
                      static_cast<uintptr_t>(tensor.shape[axis] - 1) * SizeOf(tensor.dtype);
    (tensor.strides[axis] < 0 ? footprint.begin : footprint.end) += span;
  }
  return footprint;
}

bool OverlapsItself(const Tensor& tensor) {
  if (IsDense(tensor)) return false;
  uint64_t width = SizeOf(tensor.dtype);
  for (const auto& [stride, extent] : AxesOf(tensor)) {
    if (stride < width) return true;
    width += stride * (extent - 1);
  }
  return false;
}

bool Interleaved(const Tensor& a, const Tensor& b) {
  const uintptr_t a_begin = FootprintOf(a).begin;
  const uintptr_t b_begin = FootprintOf(b).begin;
  return std::ranges::any_of(AxesOf(IsDense(a) ? b : a), [&](const auto& axis) {
    const uint64_t period = axis.first;
    if (period == 0) return false;
    const uint64_t gap = (b_begin % period + period - a_begin % period) % period;
    return WidthModulo(a, period) <= gap && gap + WidthModulo(b, period) <= period;
  });
}

}  // namespace ringmend
