// Copies the output of many processes to our own, a line at a time, behind a prefix.
#pragma once

#include <atomic>
#include <list>
#include <memory>
#include <string>
#include <thread>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "collectives/base/fd.h"

namespace ringmend {

// All writing happens on a thread of its own, so that a stalled reader blocks the processes that
// print, and never the supervisor.
class Relay {
 public:
  static absl::StatusOr<std::unique_ptr<Relay>> Start();
  ~Relay();  // Drains, and waits for that.

  // Returns the write end, for the caller to close, of a pipe that leads to `target`: 1 or 2.
  absl::StatusOr<int> Open(int target, std::string prefix);
  // The same for a pipe that exists, and may hold text already.
  void Adopt(Fd read_end, int target, std::string prefix);

  // Prints a line of the launcher's on standard error, after what the processes wrote before.
  void Print(absl::string_view message);

  // Asks the thread to forward everything that was written so far, and to close the pipes.
  void Drain();

  // Whether every Print and Drain has been carried out.
  bool idle() const { return pending_requests_ == 0; }

 private:
  explicit Relay(Fd wake);

  struct Source {
    Fd pipe;
    int target;
    std::string prefix;
    std::string held;  // The start of a line.
    absl::Time held_until = absl::InfiniteFuture();
    char last = '\n';  // The last byte passed on.
  };

  void Run();
  bool ReadReady(absl::Duration limit);
  void Read(Source& source);
  void Forward(Source& source, size_t size);
  void EndLine(int target);
  void Close(Source& source);
  const Source*& LineOwner(int target) { return line_owners_[same_target_ ? 0 : target - 1]; }

  const bool same_target_;  // Standard output and standard error lead to the same place.
  const Fd wake_;

  absl::Mutex mutex_;
  std::list<Source> opened_ ABSL_GUARDED_BY(mutex_);
  std::string messages_ ABSL_GUARDED_BY(mutex_);
  bool draining_ ABSL_GUARDED_BY(mutex_) = false;
  bool ending_ ABSL_GUARDED_BY(mutex_) = false;

  // These belong to the thread.
  std::list<Source> sources_;
  const Source* line_owners_[2] = {};  // Whose line is unfinished on each target.
  bool warned_ = false;                // That standard output cannot be written.

  std::atomic<int> pending_requests_ = 0;
  std::thread thread_;
};

}  // namespace ringmend
