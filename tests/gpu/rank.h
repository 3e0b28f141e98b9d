// What the tests that run inside a rank share.
#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <vector>

#include "collectives/nccl/gpu.h"
#include "collectives/types.h"
#include "ringmend/ringmend.h"

namespace ringmend::test {

struct Rank {
  Group group;
  Gpu& gpu;
  Gpu::Handle stream;
  bool embedded;
};
Rank& Me();

// Device memory. Its copies are ordered on its stream.
class Array {
 public:
  Array(DType dtype, size_t count, const void* values, void* stream = Me().stream.get());
  template <typename T>
  explicit Array(const std::vector<T>& values, void* stream = Me().stream.get())
      : Array(DTypeOf<T>(), values.size(), values.data(), stream) {}

  const Tensor& all() const { return tensor_; }
  Tensor Slice(size_t first, size_t count) const;

  template <typename T = float>
  std::vector<T> Read() const {
    std::vector<T> values(BytesOf(tensor_) / sizeof(T));
    CopyTo(values.data());
    return values;
  }

 private:
  void CopyTo(void* host) const;

  Gpu::Handle memory_;
  Tensor tensor_;
};

// Holds up a stream, as a long kernel would, until it is opened or destroyed.
class StreamBlocker {
 public:
  explicit StreamBlocker(void* stream);
  ~StreamBlocker() { Open(); }
  void Open() { *open_ = true; }

 private:
  std::shared_ptr<std::atomic<bool>> open_ = std::make_shared<std::atomic<bool>>();
};

}  // namespace ringmend::test
