// The memory that a case hands to the library.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <memory>
#include <vector>

#include "ringmend/ringmend.h"
#include "tests/conformance/reference.h"

namespace ringmend::test {

enum class Layout : uint8_t {
  kPrivate,
  kStrided,  // Every other element.
  kShared,   // Inside a buffer from Group::Empty.
  kVaried,   // One of the three, by rank.
};

// A one-dimensional view, with guard bytes before, after and between its elements. Copies and
// slices share the memory.
class Array {
 public:
  Array(Group& group, DType dtype, int64_t count, Layout layout = Layout::kPrivate);

  Array Slice(int64_t first, int64_t count) const;
  Tensor tensor() const;
  Tensor read_only() const;

  const Array& Fill(const Pattern& pattern) const;
  // Also checks that no guard byte has changed.
  testing::AssertionResult Holds(const Pattern& pattern) const;

 private:
  char* At(int64_t index) const { return data_ + index * stride_ * size_; }
  bool Guarded() const;

  std::shared_ptr<void> owner_;
  DType dtype_;
  int64_t size_;  // The size of an element.
  int64_t count_;
  int64_t stride_ = 1;
  char* data_ = nullptr;
  char* begin_ = nullptr;  // The start of the allocation, after its leading guard bytes.
  char* end_ = nullptr;
};

// One array for each member: either slices of one tensor, or separate ones.
class Parts {
 public:
  static Parts Joined(Group& group, DType dtype, int64_t count, Layout layout);
  static Parts Separate(Group& group, DType dtype, const std::vector<int64_t>& counts,
                        Layout layout);

  const Array& operator[](int index) const { return arrays_.at(index); }
  const std::vector<Tensor>& tensors() const { return tensors_; }

 private:
  std::vector<Array> arrays_;
  std::vector<Tensor> tensors_;
};

}  // namespace ringmend::test
