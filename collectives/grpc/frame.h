// The messages of a `grpc` link, and the memory that they are built in.
#pragma once

#include <grpcpp/support/byte_buffer.h>
#include <grpcpp/support/slice.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "collectives/base/bytes.h"

namespace ringmend {

inline constexpr size_t kLargestPayload = size_t{1} << 20;

// Begins every message, in the sender's byte order. The link's bytes follow.
struct FrameHeader {
  uint32_t credit = 0;  // How many more bytes the other side may now send.
  uint32_t last = 0;    // Not zero if the sender has closed the link.
};

// A message that is being built. Its memory comes from a pool and is handed over to gRPC, which may
// hold it indefinitely if the peer is frozen.
class OutgoingFrame {
 public:
  // Copies as many of `bytes` as fit, and returns their number.
  size_t Append(Bytes bytes);
  size_t size() const { return size_; }
  grpc::ByteBuffer Seal(FrameHeader header) &&;

 private:
  struct Block;
  struct Recycler {
    void operator()(Block* block) const;
  };
  class Pool;

  std::unique_ptr<Block, Recycler> block_;
  size_t size_ = 0;
};

struct IncomingFrame {
  FrameHeader header;
  std::vector<grpc::Slice> payload;  // No slice is empty.
  size_t size = 0;
};

// Returns nullopt if `message` is too short to have a header.
std::optional<IncomingFrame> ParseFrame(const grpc::ByteBuffer& message);

}  // namespace ringmend
