// The memory that the two ends of a shm link share. Neither end trusts what it reads here.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

namespace ringmend::shm {

inline constexpr size_t kSlots = 8;
inline constexpr size_t kSlotBytes = size_t{64} << 10;
// How many of its regions a writer may have the reader keep mapped.
inline constexpr size_t kShelves = 64;
// Neighbouring cache lines are fetched in pairs.
inline constexpr size_t kApart = 128;

enum class Kind : uint16_t {
  kInline,   // The bytes are in the slot's own cache line.
  kCopied,   // They are in the slot's buffer.
  kLent,     // They are in the region on a shelf.
  kLentNew,  // Likewise, and that region is the next file on the socket.
  kTray,     // They are in the slot's buffer, where the reader leaves its answer.
};

struct Loan {
  uint64_t offset = 0;
  uint64_t shelf = 0;
};

struct alignas(kApart) Slot {
  // The number of messages that the writer has sent, up to and with this one. Storing it
  // publishes the rest.
  std::atomic<uint64_t> number;
  uint32_t size;
  Kind kind;
  std::array<std::byte, 48> body;  // The bytes, or a Loan.
};

// One direction.
struct Lane {
  std::array<Slot, kSlots> slots;
  // The number of messages that the reader has finished with.
  alignas(kApart) std::atomic<uint64_t> consumed;
  // Who wants the doorbell. A sleeper sets its flag and then looks for work, while the other end
  // makes work and then looks at the flag. All four are sequentially consistent, so one of the two
  // sees the other.
  alignas(kApart) std::atomic<uint32_t> reader_asleep;
  alignas(kApart) std::atomic<uint32_t> writer_asleep;
  alignas(kApart) std::atomic<uint32_t> revoked;
  alignas(4096) std::array<std::array<std::byte, kSlotBytes>, kSlots> buffers;
};

// All zeros at first. The end that dialled writes to the first lane.
using Segment = std::array<Lane, 2>;

}  // namespace ringmend::shm
