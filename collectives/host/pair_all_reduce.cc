#include "collectives/host/pair_all_reduce.h"

#include <algorithm>

#include "collectives/kernels.h"

namespace ringmend {
namespace {

// With more in flight, the first buffer's part of the tensor would leave the cache before its
// result is back.
constexpr size_t kMaxBytesInFlight = 2 * RoundTripBuffers::kBytes;
// Small enough for a result to be copied to the round-trip buffer while it is in the L1 cache.
constexpr size_t kPairSliceBytes = size_t{8} << 10;

class PairAllReduce {
 public:
  PairAllReduce(const Plan& plan, const Peer& peer, ProgressEngine& engine)
      : plan_(plan),
        peer_(peer),
        buffers_(*peer.link->round_trip_buffers()),
        engine_(engine),
        reduction_{.dtype = plan.dtype, .op = plan.op, .divisor = plan.divisor},
        element_(SizeOf(plan.dtype)),
        own_(plan.parts[plan.index]),
        other_(plan.parts[1 - plan.index]),
        own_bytes_(own_.count * element_),
        other_bytes_(other_.count * element_) {}

  bool Step() {
    if (sent_ < other_bytes_ && sent_ - collected_ < kMaxBytesInFlight) {
      engine_.RecordProgress(peer_, {.write = true}, Send(), sent_, other_bytes_);
    }
    if (reduced_ < own_bytes_) {
      engine_.RecordProgress(peer_, {.read = true}, Reduce(), reduced_, own_bytes_);
    }
    if (collected_ < sent_) {
      engine_.RecordProgress(peer_, {.reply = true}, Collect(), collected_, other_bytes_);
    }
    return reduced_ == own_bytes_ && collected_ == other_bytes_;
  }

 private:
  // Each of these handles one buffer and returns its size, or returns zero if it has to wait.
  size_t Send() {
    const size_t size = std::min(RoundTripBuffers::kBytes, other_bytes_ - sent_);
    // Early, so that reading these bytes from memory overlaps with writing the undo log.
    plan_.BeforeWrite(other_.out + sent_, size);
    return buffers_.Send({other_.in + sent_, size}) ? size : 0;
  }

  size_t Reduce() {
    const size_t size = std::min(RoundTripBuffers::kBytes, own_bytes_ - reduced_);
    std::byte* buffer = buffers_.Take(size);
    if (buffer == nullptr) return 0;
    for (size_t at = 0; at < size; at += kPairSliceBytes) {
      const size_t slice = std::min(kPairSliceBytes, size - at);
      std::byte* out = own_.out + reduced_ + at;
      plan_.BeforeWrite(out, slice);
      Combine(reduction_, buffer + at, own_.in + reduced_ + at, out, slice / element_);
      CopyBytes({out, slice}, buffer + at);
    }
    buffers_.Return();
    return size;
  }

  size_t Collect() {
    const size_t size = std::min(RoundTripBuffers::kBytes, other_bytes_ - collected_);
    return buffers_.Collect({other_.out + collected_, size}) ? size : 0;
  }

  const Plan& plan_;
  const Peer peer_;
  RoundTripBuffers& buffers_;
  ProgressEngine& engine_;
  const Reduction reduction_;
  const size_t element_;
  const Part own_;
  const Part other_;
  const size_t own_bytes_;
  const size_t other_bytes_;

  size_t sent_ = 0;
  size_t reduced_ = 0;
  size_t collected_ = 0;
};

}  // namespace

absl::Status RunPairAllReduce(const Plan& plan, const Peer& peer, ProgressEngine& engine) {
  PairAllReduce all_reduce(plan, peer, engine);
  return engine.Run([&] { return all_reduce.Step(); });
}

}  // namespace ringmend
