#include "collectives/host/multicast.h"

#include <algorithm>

namespace ringmend {
namespace {

constexpr size_t kBufferBytes = size_t{1} << 20;
// Peers read one slice while the next is copied.
constexpr size_t kCopySliceBytes = size_t{128} << 10;
// Below this, the copies cost less than waiting until the peers have read the buffer.
constexpr size_t kSmallestBytes = size_t{64} << 10;

void SetSends(std::span<PeerExchange> exchanges, Bytes bytes) {
  for (PeerExchange& exchange : exchanges) {
    exchange.send = bytes;
    exchange.sent = 0;
  }
}

}  // namespace

absl::Status Multicast::Run(Bytes bytes, std::span<PeerExchange> exchanges,
                            ProgressEngine& engine) {
  Link& link = *exchanges[0].peer.link;
  if (bytes.size() < kSmallestBytes || link.CanLend(bytes)) {
    SetSends(exchanges, bytes);
    return RunExchanges(exchanges, engine);
  }
  if (!buffer_) {
    RINGMEND_ASSIGN(buffer_, link.AllocateLendable(kBufferBytes));
  }
  for (size_t start = 0; start < bytes.size(); start += kBufferBytes) {
    const Bytes piece = bytes.subspan(start, std::min(kBufferBytes, bytes.size() - start));
    RINGMEND_TRY(SendThroughBuffer(piece, exchanges, engine));
  }
  return RunExchanges(exchanges, engine);
}

// Both waits keep receiving, because a peer may be waiting in the same way for this member.
absl::Status Multicast::SendThroughBuffer(Bytes bytes, std::span<PeerExchange> exchanges,
                                          ProgressEngine& engine) {
  SetSends(exchanges, {});
  RINGMEND_TRY(engine.Run([&] {
    bool buffer_is_free = true;
    for (const PeerExchange& exchange : exchanges) buffer_is_free &= engine.Flush(exchange.peer);
    if (!buffer_is_free) AdvanceExchanges(exchanges, engine);
    return buffer_is_free;
  }));
  auto* const buffer = static_cast<std::byte*>(buffer_.get());
  size_t copied = 0;
  return engine.Run([&] {
    const Bytes slice = bytes.subspan(copied, std::min(kCopySliceBytes, bytes.size() - copied));
    CopyBytes(slice, buffer + copied);
    copied += slice.size();
    for (PeerExchange& exchange : exchanges) exchange.send = {buffer, copied};
    AdvanceExchanges(exchanges, engine);
    return std::ranges::count(exchanges, bytes.size(), &PeerExchange::sent) ==
           std::ssize(exchanges);
  });
}

}  // namespace ringmend
