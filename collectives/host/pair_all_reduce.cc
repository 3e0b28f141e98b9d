#include "collectives/host/pair_all_reduce.h"

#include <algorithm>
#include <cstring>

#include "collectives/kernels.h"
#include "collectives/types.h"

namespace ringmend {
namespace {

// More would push the first tray's part of the tensor out of the cache before its result is back.
constexpr size_t kBytesOut = 4 * Trays::kBytes;
// A result is copied to its tray while it is in the nearest cache.
constexpr size_t kSliceBytes = size_t{8} << 10;

class PairAllReduce {
 public:
  PairAllReduce(const Plan& plan, const Peer& peer, ProgressEngine& engine)
      : peer_(peer),
        trays_(*peer.link->trays()),
        engine_(engine),
        reduction_{.dtype = plan.dtype, .op = plan.op, .divisor = plan.divisor},
        element_(SizeOf(plan.dtype)),
        own_(plan.parts[plan.index]),
        other_(plan.parts[1 - plan.index]),
        own_bytes_(own_.count * element_),
        other_bytes_(other_.count * element_) {}

  bool Turn() {
    if (sent_ < other_bytes_ && sent_ - collected_ < kBytesOut) {
      engine_.Note(peer_, {.write = true}, Send(), sent_, other_bytes_);
    }
    if (reduced_ < own_bytes_) engine_.Note(peer_, {.read = true}, Reduce(), reduced_, own_bytes_);
    if (collected_ < sent_)
      engine_.Note(peer_, {.tray = true}, Collect(), collected_, other_bytes_);
    return reduced_ == own_bytes_ && collected_ == other_bytes_;
  }

 private:
  // Each of these handles one tray if it can, and returns the bytes on it.
  size_t Send() {
    const size_t size = std::min(Trays::kBytes, other_bytes_ - sent_);
    return trays_.Send({other_.in + sent_, size}) ? size : 0;
  }

  size_t Reduce() {
    const size_t size = std::min(Trays::kBytes, own_bytes_ - reduced_);
    std::byte* tray = trays_.Take(size);
    if (tray == nullptr) return 0;
    for (size_t at = 0; at < size; at += kSliceBytes) {
      const size_t slice = std::min(kSliceBytes, size - at);
      std::byte* out = own_.out + reduced_ + at;
      Combine(reduction_, tray + at, own_.in + reduced_ + at, out, slice / element_);
      std::memcpy(tray + at, out, slice);
    }
    trays_.Return();
    return size;
  }

  size_t Collect() {
    const size_t size = std::min(Trays::kBytes, other_bytes_ - collected_);
    return trays_.Collect({other_.out + collected_, size}) ? size : 0;
  }

  const Peer peer_;
  Trays& trays_;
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
  PairAllReduce duet(plan, peer, engine);
  return engine.Run([&] { return duet.Turn(); });
}

}  // namespace ringmend
