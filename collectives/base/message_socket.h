// Length-prefixed messages, and file descriptors with them, on a Unix stream socket.
#pragma once

#include <sys/types.h>

#include <cstddef>
#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "collectives/base/fd.h"
#include "collectives/base/mutex.h"
#include "collectives/base/waiter.h"

namespace ringmend {

// Any thread may send or hang up, and one thread receives. An error is the waiter's, or UNAVAILABLE
// if the connection has ended or a message is too long.
class MessageSocket {
 public:
  static constexpr size_t kMaxMessageBytes = size_t{16} << 20;

  explicit MessageSocket(Fd socket);

  // Only for poll().
  int descriptor() const { return socket_.get(); }

  // The other process, if it belongs to this user or to root. Zero if its pid is not visible here.
  std::optional<pid_t> TrustedPeer() const;

  // Ends the connection, even if a forked child still has its descriptor.
  void HangUp();
  absl::Status Send(absl::string_view message, Waiter& waiter, int attached = -1);
  // Like Send, but gives up if the socket is full, which it is only if the peer is not reading.
  void TrySend(absl::string_view message, int attached = -1);

  // The view is valid until the next Receive or Poll.
  absl::StatusOr<absl::string_view> Receive(Waiter& waiter);
  // Like Receive, but returns nothing if no whole message has arrived yet.
  absl::StatusOr<std::optional<absl::string_view>> Poll();
  // The oldest descriptor that came with a message, or an empty Fd.
  Fd TakeFile();

  struct Heartbeat {
    absl::Duration interval;
    absl::Duration timeout;
  };
  // Sends an empty message every `interval`, and passes each non-empty one that arrives to
  // `on_message`. Returns when that or the waiter fails, when the other process ends, or when it
  // has sent nothing for `timeout`.
  absl::Status RunHeartbeats(Heartbeat heartbeat, Waiter& waiter,
                             absl::FunctionRef<absl::Status(absl::string_view)> on_message);

 private:
  absl::Status Write(absl::string_view message, Waiter* waiter, int attached);

  const Fd socket_;
  Mutex send_mutex_;
  std::string outgoing_ ABSL_GUARDED_BY(send_mutex_);
  std::vector<std::byte> incoming_;
  size_t begin_ = 0;
  size_t end_ = 0;
  std::deque<Fd> files_;
};

}  // namespace ringmend
