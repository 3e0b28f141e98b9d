// Copies the output of many processes to our own, a line at a time, behind a prefix.
#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"

namespace ringmend {

// All writing happens on a thread of its own, so that a reader who stalls holds up the processes
// that print, and never the supervisor.
class Relay {
 public:
  // `watcher` sees the standard error of the processes, on the relay's thread, in whole lines
  // unless one is very long or slow to come.
  explicit Relay(std::function<void(absl::string_view)> watcher);
  ~Relay();  // Drains, and waits for that.

  // Returns the write end, for the caller to close, of a pipe that leads to `target`: 1 or 2.
  absl::StatusOr<int> Open(int target, std::string prefix);

  // Prints a line of the launcher's on standard error, after what the processes wrote before.
  void Say(absl::string_view message);

  // Has all that was written so far passed on, and the pipes closed.
  void Drain();

  // Whether every Say and Drain has been carried out.
  bool idle() const { return unserved_ == 0; }

 private:
  struct Source {
    int pipe;
    int target;
    std::string prefix;
    std::string held;  // The start of a line.
    absl::Time held_until = absl::InfiniteFuture();
    char last = '\n';  // The last byte passed on.
  };

  void Run();
  bool Pump(absl::Duration patience);
  void Read(Source& source);
  void Pass(Source& source, size_t size);
  void EndLine(int target);
  void Close(Source& source);
  const Source*& LineOwner(int target) { return line_owners_[one_screen_ ? 0 : target - 1]; }

  const std::function<void(absl::string_view)> watcher_;
  const bool one_screen_;  // Standard output and standard error lead to the same place.
  const int wake_;

  absl::Mutex mutex_;
  std::list<Source> opened_ ABSL_GUARDED_BY(mutex_);
  std::string messages_ ABSL_GUARDED_BY(mutex_);
  bool draining_ ABSL_GUARDED_BY(mutex_) = false;
  bool ending_ ABSL_GUARDED_BY(mutex_) = false;

  // These belong to the thread.
  std::list<Source> sources_;
  const Source* line_owners_[2] = {};  // Whose line is unfinished on each target.

  std::atomic<int> unserved_ = 0;
  std::thread thread_;
};

}  // namespace ringmend
