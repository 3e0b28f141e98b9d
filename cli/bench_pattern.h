// The benchmark's inputs, and the results that they must give.
#pragma once

#include <cstddef>
#include <vector>

#include "ringmend/tensor.h"

namespace ringmend {

// An endless, periodic run of elements. They are small whole numbers, so that a reduction has one
// right result in whatever order it is done.
class Pattern {
 public:
  static Pattern InputOf(int rank, int ranks, DType dtype, ReduceOp op);
  // The reduction of every rank's input.
  static Pattern Reduced(int ranks, DType dtype, ReduceOp op);

  void Write(std::byte* data, size_t count) const;
  // How many of `count` elements differ from the run that begins at its element `first`.
  size_t CountWrong(const std::byte* data, size_t count, size_t first = 0) const;

 private:
  explicit Pattern(DType dtype);

  size_t element_size_;
  std::vector<std::byte> periods_;  // Two, so that a whole one begins at any phase.
};

}  // namespace ringmend
