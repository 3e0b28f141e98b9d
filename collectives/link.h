// What every transport offers: a stream of bytes in each direction between two workers.
#pragma once

#include <poll.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>

#include "collectives/base/bytes.h"

namespace ringmend {

// What a thread that is about to sleep wants from a link.
struct Interest {
  bool read = false;   // Bytes to read.
  bool write = false;  // Room to write.
  bool flush = false;  // Flushed().
  bool tray = false;   // A tray to come back.
};

// On a link of shared memory, bytes can go to the peer on a tray, be changed there, and come back.
// Trays keep their place in the link's stream and come back in order. Both ends know their sizes.
// An end writes nothing else until it has collected all of its trays.
class Trays {
 public:
  static constexpr size_t kBytes = size_t{64} << 10;

  // Copies at most kBytes to a tray and sends it. False if there is no room.
  virtual bool Send(Bytes bytes) = 0;
  // The peer's next tray, which is this end's until Return. Null if it has not come. Anything but a
  // tray of this size breaks the link.
  virtual std::byte* Take(size_t size) = 0;
  virtual void Return() = 0;
  // Copies from the oldest tray that this end sent, which frees it. False if it is not back yet.
  virtual bool Collect(MutableBytes out) = 0;

 protected:
  ~Trays() = default;
};

// No method waits. One thread uses a link at a time. Bytes that were written reach a live peer even
// if the link is destroyed straight after.
class Link {
 public:
  virtual ~Link() = default;

  // Copies as many of `bytes` as there is room for, and returns their number.
  virtual size_t Write(Bytes bytes) = 0;
  // Like Write, but the link may let the peer read the bytes where they are. They must then stay
  // as they are until the peer has read them, Flushed() holds or Revoke() is called.
  virtual size_t Lend(Bytes bytes) { return Write(bytes); }
  // Whether these bytes are in memory that the peer could read.
  virtual bool CanLend(Bytes /*bytes*/) const { return false; }
  virtual bool Flushed() { return true; }
  // Takes back all that was lent. The link is of no use afterwards.
  virtual void Revoke() {}

  // Some of the next `most` bytes, valid until Consume; none if none have come. The view may end
  // in the middle of an element.
  virtual Bytes Peek(size_t most) = 0;
  // Drops the first `size` bytes of that view. False if they were revoked in the meantime, in which
  // case what was read is worthless and the link is broken.
  virtual bool Consume(size_t size) = 0;
  // Moves the bytes that have come into `out`, and returns their number.
  virtual size_t Read(MutableBytes out);

  // Null at both ends of a link that has none.
  virtual Trays* trays() { return nullptr; }

  // Whether the peer has gone or broken the protocol. Bytes that it sent before can still be read,
  // so this counts only if a further try to move bytes moves none.
  virtual bool Broken() = 0;

  // Prepares to sleep: the result is polled, and fires once `interest` can be served or the link
  // breaks. Nothing is returned if that is so already. Disarm follows in both cases.
  virtual std::optional<pollfd> Arm(Interest interest) = 0;
  virtual void Disarm() {}

  // Whether trying again in a loop is faster than sleeping. It is not when another thread of this
  // process has to run for bytes to move.
  virtual bool RewardsSpinning() const { return true; }

  // The transport's name.
  virtual const char* kind() const { return ""; }
  // If set, whoever sleeps on this link adds the nanoseconds to it.
  std::atomic<int64_t>* slept = nullptr;
};

// Drawn by each worker, and given to its peers over gRPC.
using Secret = std::array<uint8_t, 32>;

// The first bytes on a new link, from the worker that dialled.
struct LinkHello {
  uint64_t channel = 0;  // Which group and epoch the link is for.
  int64_t from = 0;      // The dialler's rank.
  Secret secret{};       // Of the worker that was dialled.
};

// Takes a link whose hello had the right secret.
using LinkSink = std::function<void(const LinkHello&, std::unique_ptr<Link>)>;

}  // namespace ringmend
