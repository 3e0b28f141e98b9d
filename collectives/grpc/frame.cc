#include "collectives/grpc/frame.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <mutex>
#include <utility>

namespace ringmend {
namespace {

constexpr size_t kMostIdleBlocks = 8;

}  // namespace

// The header goes at the end of the first cache line, so that the payload is cache-line aligned.
struct OutgoingFrame::Block {
  alignas(kCacheLine) std::array<std::byte, kCacheLine + kLargestPayload> bytes;
};

class OutgoingFrame::Pool {
 public:
  // Never destroyed, because gRPC may give a block back while the process exits.
  static Pool& Get() {
    static auto* const pool = new Pool;
    return *pool;
  }

  Block* Take() {
    const std::lock_guard lock(mutex_);
    if (idle_.empty()) return new Block;
    Block* block = idle_.back().release();
    idle_.pop_back();
    return block;
  }

  void Give(Block* block) {
    std::unique_ptr<Block> owned(block);
    const std::lock_guard lock(mutex_);
    if (idle_.size() < kMostIdleBlocks) idle_.push_back(std::move(owned));
  }

 private:
  std::mutex mutex_;
  std::vector<std::unique_ptr<Block>> idle_;
};

void OutgoingFrame::Recycler::operator()(Block* block) const { Pool::Get().Give(block); }

size_t OutgoingFrame::Append(Bytes bytes) {
  if (!block_) block_.reset(Pool::Get().Take());
  const size_t size = std::min(bytes.size(), kLargestPayload - size_);
  std::copy_n(bytes.data(), size, block_->bytes.data() + kCacheLine + size_);
  size_ += size;
  return size;
}

grpc::ByteBuffer OutgoingFrame::Seal(FrameHeader header) && {
  if (!block_) {
    const grpc::Slice slice(&header, sizeof header);
    return {&slice, 1};
  }
  std::byte* start = block_->bytes.data() + kCacheLine - sizeof header;
  std::memcpy(start, &header, sizeof header);
  const auto recycle = [](void* block) { Pool::Get().Give(static_cast<Block*>(block)); };
  const grpc::Slice slice(start, sizeof header + size_, recycle, block_.release());
  return {&slice, 1};
}

std::optional<IncomingFrame> ParseFrame(const grpc::ByteBuffer& message) {
  std::vector<grpc::Slice> slices;
  if (!message.Dump(&slices).ok()) return std::nullopt;
  IncomingFrame frame;
  MutableBytes missing = std::as_writable_bytes(std::span(&frame.header, 1));
  for (grpc::Slice& slice : slices) {
    const size_t taken = std::min(missing.size(), slice.size());
    if (taken > 0) std::memcpy(missing.data(), slice.begin(), taken);
    missing = missing.subspan(taken);
    if (taken == slice.size()) continue;
    frame.size += slice.size() - taken;
    frame.payload.push_back(taken == 0 ? std::move(slice) : slice.sub(taken, slice.size()));
  }
  if (!missing.empty()) return std::nullopt;
  return frame;
}

}  // namespace ringmend
