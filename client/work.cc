#include <algorithm>
#include <string>
#include <utility>

#include "client/work_state.h"
#include "collectives/base/interrupt.h"
#include "collectives/base/waiter.h"

namespace ringmend {
namespace {

// An interrupt aborts the rank, which completes the call.
void WaitUntilDone(const Work& work, const Work::State& state) {
  while (!work.Done(kInterruptInterval)) {
    if (!InterruptRequested()) continue;
    if (const auto backend = state.backend.lock()) {
      backend->Abort(std::string(Interrupted().message()));
    }
  }
}

}  // namespace

void Work::State::Complete(const absl::StatusOr<Outcome>& outcome) {
  std::vector<Callback> waiting;
  {
    const MutexLock lock(mutex);
    result = outcome;
    done = true;
    waiting.swap(callbacks);
  }
  completed.notify_all();
  for (const Callback& callback : waiting) callback(outcome);
}

Work::Work(std::shared_ptr<State> state) : state_(std::move(state)) {}
Work::Work(Work&&) noexcept = default;

Work& Work::operator=(Work&& other) noexcept {
  const Work held(std::exchange(state_, std::move(other.state_)));
  return *this;
}

Work::~Work() {
  if (state_) WaitUntilDone(*this, *state_);
}

absl::StatusOr<Outcome> Work::Wait() const {
  if (!state_->fork_guard.in_same_process()) return ForkGuard::ForkedChildError();
  WaitUntilDone(*this, *state_);
  // Group::members changes here rather than on completion, so that it does so at the same line of
  // the program on every rank.
  if (state_->known_members) state_->known_members->Update(state_->sequence, state_->result);
  return state_->result;
}

bool Work::Done(absl::Duration patience) const {
  if (!state_->fork_guard.in_same_process()) return true;
  const MutexLock lock(state_->mutex);
  const absl::Duration deadline = Uptime() + patience;
  for (absl::Duration left = patience; !state_->done && left > absl::ZeroDuration();
       left = deadline - Uptime()) {
    state_->completed.wait_for(state_->mutex,
                               absl::ToChronoNanoseconds(std::min(left, absl::Hours(1))));
  }
  return state_->done;
}

void Work::OnDone(std::function<void(const absl::StatusOr<Outcome>&)> callback) const {
  if (!state_->fork_guard.in_same_process()) return callback(ForkGuard::ForkedChildError());
  {
    const MutexLock lock(state_->mutex);
    if (!state_->done) return state_->callbacks.push_back(std::move(callback));
  }
  callback(state_->result);
}

}  // namespace ringmend
