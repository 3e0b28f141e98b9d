// The benchmark's inputs, and the results that they must give.
#pragma once

#include <cstddef>
#include <vector>

#include "ringmend/tensor.h"

namespace ringmend {

// A periodic sequence of elements. They are small whole numbers, so that a reduction has one
// right result in whatever order it is done.
class Pattern {
 public:
  static Pattern InputOf(int rank, int ranks, DType dtype, ReduceOp op);
  // The reduction of every rank's input.
  static Pattern Reduced(int ranks, DType dtype, ReduceOp op);

  void Write(std::byte* data, size_t count) const;
  // How many of `count` elements differ from the sequence, starting at its element `first`.
  size_t CountWrong(const std::byte* data, size_t count, size_t first = 0) const;

 private:
  // The reduction of the inputs of `count` ranks from `first` on, in a job of `ranks`.
  Pattern(int first, int count, int ranks, DType dtype, ReduceOp op);

  size_t element_size_;
  std::vector<std::byte> periods_;  // Two periods, so that a full one starts at any offset.
};

}  // namespace ringmend
