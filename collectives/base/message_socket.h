// Messages and files between a daemon and its trainer, on a Unix socket. A message is also the
// doorbell for the shared memory that it speaks of.
#pragma once

#include <sys/types.h>

#include <cstddef>
#include <deque>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "collectives/base/fd.h"
#include "collectives/base/waiter.h"

namespace ringmend {

// An error is the waiter's, or UNAVAILABLE if the connection has ended or a frame is too long.
class MessageSocket {
 public:
  static constexpr size_t kMaxMessageBytes = size_t{16} << 20;

  explicit MessageSocket(Fd socket);

  // The other process, if it belongs to this user or to root. Zero if its pid is not visible here.
  std::optional<pid_t> TrustedPeer() const;

  // These two are for any thread, and the rest for one. A forked child cannot keep it open.
  void HangUp();
  absl::Status Send(absl::string_view message, Waiter& waiter, int attached = -1);
  // The view is valid until the next call.
  absl::StatusOr<absl::string_view> Receive(Waiter& waiter);
  // The oldest file that has come, if any has.
  Fd TakeFile();

  struct Pulse {
    absl::Duration beat;
    absl::Duration silence;
  };
  // Sends an empty message every beat, and gives `hear` all others that come, until `hear` or the
  // waiter fails, the other process ends, or it is silent for too long.
  // Time for which this process itself stood still does not count as silence.
  absl::Status Converse(Pulse pulse, Waiter& waiter,
                        absl::FunctionRef<absl::Status(absl::string_view)> hear);

 private:
  // Nothing if no whole message has come.
  absl::StatusOr<std::optional<absl::string_view>> Poll();

  const Fd socket_;
  std::mutex sending_;
  std::string outgoing_;
  std::vector<std::byte> incoming_;
  size_t begin_ = 0;
  size_t end_ = 0;
  std::deque<Fd> files_;
};

}  // namespace ringmend
