// The benchmark's checking and timing loop. It runs over any BenchBackend, so that Ringmend, MPI
// and NCCL are all timed by the same code.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <ostream>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "cli/bench/bench.h"
#include "collectives/call.h"
#include "ringmend/tensor.h"

namespace ringmend {

// The root, where there is one, is the first rank. kSend is a ping-pong: each rank at an even
// position sends to the next, if there is one, which sends the same bytes back.
struct BenchCall {
  Verb collective;  // One of those that BenchOptions lists.
  DType dtype;
  ReduceOp op;
  size_t count;  // Of one rank's part, where a buffer has parts.
  size_t input_count;
  size_t output_count;  // Zero for a collective that works in place.
  std::byte* input = nullptr;
  std::byte* output = nullptr;
  Compression compression = Compression::kNone;
};

// One rank of the library that is timed.
class BenchBackend {
 public:
  virtual ~BenchBackend() = default;

  virtual int index() const = 0;
  virtual int size() const = 0;
  // By default, page-aligned heap memory.
  virtual absl::StatusOr<std::shared_ptr<void>> Allocate(size_t bytes);
  virtual absl::Status Repeat(const BenchCall& call, int64_t times) = 0;
  // Makes the call whose result is checked. The result must end up in the memory from Allocate.
  virtual absl::Status RunOnce(const BenchCall& call) { return Repeat(call, 1); }
  // The largest `value` of any rank.
  virtual absl::StatusOr<double> Max(double value) = 0;
};

// The seconds that one call takes: the median over batches of back-to-back calls, which together
// last about `seconds`. `repeat` runs a batch, and `max` picks the slowest rank's time for it.
absl::StatusOr<double> TimeCalls(double seconds, absl::FunctionRef<absl::Status(int64_t)> repeat,
                                 absl::FunctionRef<absl::StatusOr<double>(double)> max);

// Checks and times every row that `options` ask for. The first rank prints them to `out`.
// A wrong result is DATA_LOSS, after the last row.
absl::Status Sweep(const BenchOptions& options, BenchBackend& backend, std::ostream& out);

}  // namespace ringmend
