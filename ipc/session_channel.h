// The messages between a trainer and its daemon in one session. A short message goes through shared
// memory unless its receiver is asleep, and all others go through the session's socket.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include "collectives/base/message_socket.h"

namespace ringmend {

// For one thread at a time. Errors are those of MessageSocket. Neither end trusts the memory.
class SessionChannel {
 public:
  // Both ends map this much zeroed memory, aligned to a page.
  static constexpr size_t kSharedBytes = 8192;
  // After a call with more bytes, waking up takes little of the time, and a spinning thread would
  // keep the scheduler from giving each daemon a core.
  static constexpr size_t kMostBytesToSpinFor = size_t{128} << 10;

  // `side` is 0 at one end and 1 at the other. Every later message must go through this object.
  SessionChannel(MessageSocket& socket, Waiter& waiter, std::byte* shared, size_t side);

  absl::Status Send(absl::string_view message, int attached = -1);
  // If `spins`, it spins before it sleeps. The view is valid until the next Receive.
  absl::StatusOr<absl::string_view> Receive(bool spins);

 private:
  // One direction. `state` is the number of a message, counted from 1, times two, plus one while
  // that message is in `body`. Otherwise the messages up to that number have been taken or use the
  // socket. For a later message, whichever end first changes `state` picks the way.
  struct Mailbox {
    std::atomic<uint64_t> state;
    std::atomic<uint32_t> size;
    std::array<char, kSharedBytes / 2 - 16> body;
  };
  static_assert(2 * sizeof(Mailbox) == kSharedBytes);

  MessageSocket& socket_;
  Waiter& waiter_;
  Mailbox& out_;
  Mailbox& in_;
  uint64_t sent_ = 0;
  uint64_t received_ = 0;
  decltype(Mailbox::body) taken_{};
};

}  // namespace ringmend
