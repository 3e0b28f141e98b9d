// The pipelined ring, written once for every link and for five of the collectives.
//
// The data has one part for each member, and a part moves in segments. In each of the first n-1
// steps a member adds its input to a part and passes it on, which leaves member i with the result
// of part i. In the next n-1 steps the results go round. Either half can run alone. With one part
// that is not empty, the first half is a reduce and the second a broadcast.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "absl/status/status.h"
#include "collectives/host/progress_engine.h"
#include "ringmend/tensor.h"

namespace ringmend {

struct Part {
  const std::byte* in = nullptr;  // Read when reducing. When only gathering, read by its owner.
  std::byte* out = nullptr;       // May be `in`. When only gathering, its owner does not write it.
  size_t count = 0;
};

enum class Phases : uint8_t { kReduce, kGather, kBoth };

// How much is under way on a link. It is the same on every member, and does not affect results.
struct Pipeline {
  size_t segment_bytes = size_t{256} << 10;  // Of partial results.
  size_t window = 4;                         // The segments that take each step together.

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
};

// For two members or more. Memory of the parts may still be lent when it returns.
absl::Status RunRing(const Plan& plan, const Peer& previous, const Peer& next, std::byte* scratch,
                     ProgressEngine& engine);

}  // namespace ringmend
