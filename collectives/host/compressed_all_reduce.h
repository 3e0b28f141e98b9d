// All-reduce of floats that travel in a Compression format.
//
// Each member owns a part. The others send it their inputs for that part, encoded. It adds them to
// its own, encodes the result, sends that to all, and decodes it as they do, so that all have the
// same bits. A value is thus encoded twice, where a ring would encode it once for each member.
//
// A part moves in slices. In round k a member reads message k - kLag of each peer, and writes
// message k, which holds its input for the peer's slice k and the result of its own slice k - kLag.
// So kLag messages are in flight on each link while the members compute.
#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "collectives/host/exchange.h"
#include "collectives/host/ring.h"
#include "ringmend/compression.h"

namespace ringmend {

// Where a member stores what its encoding rounded away: an element for each of all the parts, in
// their order. The members' residuals add up to the exact sum less the sum that was delivered.
struct Residual {
  std::byte* data = nullptr;  // Null if it is not wanted.
  DType dtype = DType::kFloat32;
};

// It keeps its buffers from one call to the next.
class CompressedAllReduce {
 public:
  explicit CompressedAllReduce(ProgressEngine& engine) : engine_(engine) {}

  // The parts must be adjacent, and begin at multiples of kCodecAlignment elements. `peers` are the
  // other members, in ring order starting with the next one. It never calls Link::Lend.
  absl::Status Run(const Plan& plan, Compression format, Residual residual,
                   std::span<const PeerExchange> peers);

 private:
  static constexpr size_t kLag = 8;

  // The messages between this member and one peer.
  struct Stream {
    Peer peer;
    size_t position = 0;
    std::vector<std::byte> incoming;
    size_t received = 0;  // Bytes of `incoming`.
    // Message k is at k modulo the size, until it has been written.
    std::array<std::vector<std::byte>, kLag + 1> outgoing;
    size_t written = 0;        // Whole messages.
    size_t written_bytes = 0;  // Of the next one.
  };
  // Elements of one part.
  struct Slice {
    size_t first = 0;  // Counted from the start of the first part.
    size_t count = 0;
  };

  // The slice of the part at `position` whose number is `round` - `lag`. Empty if there is none.
  Slice SliceOf(size_t position, size_t round, size_t lag) const;
  size_t EncodedSizeOf(Slice slice) const;
  absl::Status Receive(size_t round);
  bool Write(Stream& stream, size_t end);
  void Compute(size_t round);
  void ReduceOwnSlice(Slice slice);
  const float* Load(Slice slice);
  void EncodeSlice(Slice slice, const float* values, float weight, std::byte* out);
  void DecodeResult(Slice slice, const std::byte* encoded);

  ProgressEngine& engine_;
  const Plan* plan_ = nullptr;
  Compression format_ = Compression::kNone;
  Residual residual_;
  size_t slice_count_ = 0;  // The most elements in a slice.
  std::vector<Stream> streams_;
  std::vector<float> values_;
  std::vector<float> decoded_;
  std::vector<std::byte> result_;  // This member's latest slice, encoded.
};

}  // namespace ringmend
