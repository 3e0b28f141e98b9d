// Python's arrays as tensors, without a copy.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <string>

#include "absl/container/inlined_vector.h"
#include "ringmend/ringmend.h"

namespace ringmend::python {

// The arrays of one call. Their memory stays valid while this lives. It needs the GIL throughout.
class Arrays {
 public:
  // Views `argument`: an array, or a list or tuple of arrays. Anything else is a TypeError
  // that calls the argument `name`.
  TensorList Borrow(nanobind::handle argument, const char* name);

 private:
  struct Label {
    const char* name;
    int index;  // In a list, or -1.
    std::string Text() const;
  };

  Tensor BorrowOne(nanobind::handle object, Label label);

  absl::InlinedVector<nanobind::ndarray<nanobind::ro>, 2> held_;
};

// The `size` bytes of `buffer` as a NumPy array that keeps them alive.
nanobind::ndarray<nanobind::numpy, uint8_t> BytesAsArray(Buffer buffer, size_t size);

}  // namespace ringmend::python
