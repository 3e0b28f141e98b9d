// The pipelined ring algorithm, shared by every transport and by five of the collectives.
//
// The data has one part for each member, and a part moves in segments. In each of the n-1 steps of
// the reduce phase, a member adds its input to a part and passes it on, which leaves member i with
// the result of part i. In the n-1 steps of the gather phase, the results travel round the ring.
// Either phase can run alone. If only one part is non-empty, the first phase is a reduce and the
// second a broadcast.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "absl/status/status.h"
#include "collectives/host/progress_engine.h"
#include "collectives/host/undo_log.h"
#include "ringmend/tensor.h"

namespace ringmend {

struct Part {
  // Read in the reduce phase. With Phases::kGather, read only by the part's owner.
  const std::byte* in = nullptr;
  // May equal `in`. With Phases::kGather, the part's owner does not write it.
  std::byte* out = nullptr;
  size_t count = 0;
};

enum class Phases : uint8_t { kReduce, kGather, kBoth };

// How much data is in flight on a link. It must be the same on every member, and does not affect
// results.
struct Pipeline {
  size_t segment_bytes = size_t{256} << 10;  // Measured in the accumulator type.
  size_t window = 4;                         // How many segments take each step together.

  size_t scratch_bytes() const { return 2 * window * segment_bytes; }
};

// What one member does with one block.
struct Plan {
  std::span<const Part> parts;
  size_t index = 0;  // This member's position.
  Phases phases = Phases::kBoth;
  DType dtype = DType::kUInt8;
  ReduceOp op = ReduceOp::kSum;
  int divisor = 1;
  Pipeline pipeline;
  UndoLog* undo = nullptr;  // If set, the parts' `out` are in its current block.
  bool past_cache = false;  // For the gather phase. See Link::ReadPastCache.

  // An algorithm calls this before it writes to a part's `out`.
  void BeforeWrite(const std::byte* out, size_t size) const {
    if (undo != nullptr) undo->Save({out, size});
  }
};

// Needs at least two members. Links may still refer to the parts' memory (see Link::Lend) when it
// returns.
absl::Status RunRing(const Plan& plan, const Peer& previous, const Peer& next, std::byte* scratch,
                     ProgressEngine& engine);

}  // namespace ringmend
