// How a worker reaches tensors that are not in its own memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "absl/status/status.h"
#include "collectives/base/bytes.h"
#include "collectives/call.h"

namespace ringmend {

// A block is at most kMaxBlockBytes, and needs at most kStagingBytes of staging memory.
inline constexpr size_t kMaxBlockBytes = size_t{16} << 20;
inline constexpr size_t kStagingBytes = 2 * kMaxBlockBytes + (size_t{2} << 20);

// A range of a tensor, and where its copy is in the staging memory.
struct Page {
  Extent extent;
  size_t at = 0;  // The offset in the staging memory.
};

// Copies to and from tensors that are in another process. Their `data` is null.
class Pager {
 public:
  virtual ~Pager() = default;

  // kStagingBytes of memory that both processes have mapped.
  virtual std::byte* staging() = 0;
  // Copies `stores` from the staging memory to their tensors, and then `loads` from their tensors
  // to the staging memory. `stores` are sorted by `at`.
  virtual absl::Status Swap(std::span<const Page> stores, std::span<const Page> loads) = 0;
};

enum class Access : uint8_t { kRead = 1, kWrite = 2, kBoth = 3 };

}  // namespace ringmend
