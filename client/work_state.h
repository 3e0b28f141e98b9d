// What a Work and the thread that runs its call share.
#pragma once

#include <condition_variable>
#include <functional>
#include <memory>
#include <vector>

#include "client/backend.h"
#include "client/fork_guard.h"
#include "client/known_members.h"
#include "collectives/base/mutex.h"
#include "ringmend/ringmend.h"

namespace ringmend {

struct Work::State {
  using Callback = std::function<void(const absl::StatusOr<Outcome>&)>;

  // Sets the result, once, and runs the callbacks.
  void Complete(const absl::StatusOr<Outcome>& outcome);

  const ForkGuard fork_guard;
  std::weak_ptr<Backend> backend;               // Aborted if a wait is interrupted.
  std::shared_ptr<KnownMembers> known_members;  // Set under on-failure=continue.
  uint64_t sequence = 0;                        // From KnownMembers::NextSequence.

  Mutex mutex;
  std::condition_variable_any completed;
  bool done ABSL_GUARDED_BY(mutex) = false;
  absl::StatusOr<Outcome> result;  // Constant once it is done.
  std::vector<Callback> callbacks ABSL_GUARDED_BY(mutex);
};

}  // namespace ringmend
