#include "ipc/session_channel.h"

#include <algorithm>

#include "collectives/base/interrupt.h"
#include "collectives/base/spinner.h"

namespace ringmend {

SessionChannel::SessionChannel(MessageSocket& socket, Waiter& waiter, std::byte* shared,
                               size_t side)
    : socket_(socket),
      waiter_(waiter),
      out_(reinterpret_cast<Mailbox*>(shared)[side]),
      in_(reinterpret_cast<Mailbox*>(shared)[1 - side]) {}

absl::Status SessionChannel::Send(absl::string_view message, int attached) {
  const uint64_t by_socket = 2 * ++sent_;
  // The mailbox may still hold an earlier message, or the receiver may have picked the socket.
  if (uint64_t state = out_.state.load(); state % 2 == 0 && state < by_socket) {
    const bool fits = attached < 0 && message.size() <= out_.body.size();
    if (fits) {
      message.copy(out_.body.data(), message.size());
      out_.size.store(static_cast<uint32_t>(message.size()), std::memory_order_relaxed);
    }
    if (out_.state.compare_exchange_strong(state, by_socket + (fits ? 1 : 0)) && fits) {
      return absl::OkStatus();
    }
  }
  return socket_.Send(message, waiter_, attached);
}

absl::StatusOr<absl::string_view> SessionChannel::Receive(bool spins) {
  // A sleep would check these, and there may be none.
  if (waiter_.aborted()) return waiter_.status();
  if (InterruptRequested()) return Interrupted();

  const uint64_t by_socket = 2 * ++received_;
  uint64_t state = in_.state.load();
  for (Spinner spinner; spins && state < by_socket && spinner.Spin();) state = in_.state.load();
  // If this fails, the sender has just picked the way.
  if (state < by_socket) in_.state.compare_exchange_strong(state, by_socket);
  if (state != by_socket + 1) return socket_.Receive(waiter_);
  const size_t size = std::min<size_t>(in_.size.load(std::memory_order_relaxed), taken_.size());
  std::copy_n(in_.body.begin(), size, taken_.begin());
  in_.state.store(by_socket, std::memory_order_release);
  return absl::string_view(taken_.data(), size);
}

}  // namespace ringmend
