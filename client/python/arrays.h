// Python's arrays as tensors, without a copy.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <string>

#include "absl/container/inlined_vector.h"
#include "ringmend/ringmend.h"

namespace ringmend::python {

// The arrays of one call. Their memory stays valid while this lives. Every use needs the GIL.
class Arrays {
 public:
  // Views `argument`: an array, or a list or tuple of arrays. Anything else is a TypeError
  // that calls the argument `name`.
  TensorList::Storage Borrow(nanobind::handle argument, const char* name);

 private:
  // Names an array in an error: "x", or "x[2]".
  struct Label {
    const char* name;
    int index;  // In a list, or -1.
  };

  [[noreturn]] static void ThrowTypeError(Label label, const std::string& problem);
  Tensor BorrowOne(nanobind::handle object, Label label);

  absl::InlinedVector<nanobind::ndarray<nanobind::ro>, 2> held_;
};

// The bytes of `buffer` as a NumPy array that keeps them alive.
nanobind::ndarray<nanobind::numpy, uint8_t> BytesAsArray(Buffer buffer);

}  // namespace ringmend::python
