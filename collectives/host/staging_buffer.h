// Gives algorithms plain memory for one block of a call at a time, whatever the tensors are like.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "collectives/call.h"
#include "collectives/link.h"

namespace ringmend {

// A block, which is this large at most, needs no more room than kRoomBytes.
inline constexpr size_t kMaxBlockBytes = size_t{16} << 20;
inline constexpr size_t kStagingBytes = 2 * kMaxBlockBytes + (size_t{2} << 20);

struct Page {
  Extent extent;
  size_t at = 0;  // Its offset in the room.
};

// Reaches tensors that are in another process. Their `data` is null.
class Pager {
 public:
  virtual ~Pager() = default;

  // kRoomBytes that both processes can reach.
  virtual std::byte* staging() = 0;
  // Copies `stores` from the room to their tensors, and then `loads` into the room. `stores`
  // are in the order of their places.
  virtual absl::Status Swap(std::span<const Page> stores, std::span<const Page> loads) = 0;
};

enum class Access : uint8_t { kRead = 1, kWrite = 2, kBoth = 3 };

// For each block: Open its extents, Load, work. After the last block, Load once more.
class StagingBuffer {
 public:
  void Begin(const Call& call, Pager* pager);

  // The tensor's own memory if that will do, and otherwise a place in the room.
  std::byte* Open(const Extent& extent, Access access);
  // The whole tensors from `first` up to `end`, one after another in the room.
  std::byte* OpenPacked(size_t first, size_t end, Access access);

  // Stores what the block before wrote to the room, and loads what this one reads.
  absl::Status Load() { return idle_ ? absl::OkStatus() : Turn(); }

  // Whether the next Load may overwrite memory that the current block uses.
  bool in_use() const { return !idle_; }

 private:
  std::byte* Room();
  void Place(const Extent& extent, Access access);
  absl::Status Turn();

  const Call* call_ = nullptr;
  Pager* pager_ = nullptr;
  std::unique_ptr<std::byte[]> own_memory_;
  size_t used_ = 0;
  bool idle_ = true;
  std::vector<Page> loads_;
  std::vector<Page> stores_;       // Of the block before.
  std::vector<Page> next_stores_;  // Of the block being opened.
};

}  // namespace ringmend
