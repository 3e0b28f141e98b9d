// Keeps several transfers moving on one thread, and sleeps when none of them can.
#pragma once

#include <array>
#include <cstddef>
#include <cstring>
#include <vector>

#include "absl/status/status.h"
#include "collectives/base/errors.h"
#include "collectives/base/waiter.h"
#include "collectives/link.h"
#include "collectives/types.h"

namespace ringmend {

struct Peer {
  int rank = -1;
  Link* link = nullptr;
};

// Carries the front of an element over to the next view, when a link splits one.
struct Splinter {
  std::array<std::byte, kMaxElementSize> bytes;
  size_t size = 0;
};

class ProgressEngine {
 public:
  // `may_spin` is false where ranks outnumber cores, since spinning then holds up the very rank
  // that it waits for.
  ProgressEngine(Waiter& waiter, bool may_spin) : waiter_(waiter), may_spin_(may_spin) {}

  // Calls `turn` until it returns true. A turn tries each of its transfers once, by the methods
  // below. An error is the waiter's, or a LinkFailure.
  template <typename Turn>
  absl::Status Run(Turn turn) {
    for (Stall stall;;) {
      moved_ = false;
      wants_.clear();
      if (turn()) return absl::OkStatus();
      if (waiter_.aborted()) return waiter_.status();
      if (moved_) {
        stall = {};
      } else {
        RINGMEND_TRY(Idle(stall));
      }
    }
  }

  // Each of these moves what it can from `done` on, advances `done`, and says if that was all.
  bool Write(const Peer& peer, Bytes bytes, size_t& done) {
    if (done == bytes.size()) return true;
    return Note(peer, {.write = true}, peer.link->Write(bytes.subspan(done)), done, bytes.size());
  }
  bool Lend(const Peer& peer, Bytes bytes, size_t& done) {
    if (done == bytes.size()) return true;
    return Note(peer, {.write = true}, peer.link->Lend(bytes.subspan(done)), done, bytes.size());
  }
  bool Read(const Peer& peer, MutableBytes bytes, size_t& done) {
    if (done == bytes.size()) return true;
    return Note(peer, {.read = true}, peer.link->Read(bytes.subspan(done)), done, bytes.size());
  }
  // Hands `take(data, first, count)` whole elements, where the link has them. It counts elements.
  template <typename Take>
  bool Receive(const Peer& peer, size_t element, size_t count, size_t& done, Splinter& splinter,
               Take take) {
    if (done == count) return true;
    const Bytes view = splinter.size > 0 ? Bytes() : peer.link->Peek((count - done) * element);
    size_t taken = view.size() / element;
    if (taken > 0) {
      take(view.data(), done, taken);
      if (!peer.link->Consume(taken * element)) taken = 0;
    } else if ((splinter.size > 0 || !view.empty()) &&
               Read(peer, {splinter.bytes.data(), element}, splinter.size)) {
      splinter.size = 0;
      taken = 1;
      take(splinter.bytes.data(), done, taken);
    }
    return Note(peer, {.read = true}, taken, done, count);
  }

  // Whether the peer has read all that it was lent.
  bool Flush(const Peer& peer);

  // For a transfer that the turn tried by itself: advances `done` by `moved` or, if that is
  // nothing, notes what to wait for. Says if `done` has reached `size`.
  bool Note(const Peer& peer, Interest interest, size_t moved, size_t& done, size_t size) {
    done += moved;
    if (moved > 0) {
      moved_ = true;
    } else {
      Add(peer, interest);
    }
    return done == size;
  }

 private:
  struct Want {
    Peer peer;
    Interest interest;
  };
  // The state of a run of turns in which nothing moved.
  struct Stall {
    int turns = 0;
    absl::Duration since;
    bool spun = false;
    const Link* broken = nullptr;
  };

  void Add(const Peer& peer, Interest interest);
  absl::Status Idle(Stall& stall);
  bool Spin(Stall& stall);
  absl::Status Sleep();

  Waiter& waiter_;
  const bool may_spin_;
  bool moved_ = false;
  std::vector<Want> wants_;
  std::vector<pollfd> fds_;
};

}  // namespace ringmend
