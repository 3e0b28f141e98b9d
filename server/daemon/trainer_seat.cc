#include "server/daemon/trainer_seat.h"

#include "ipc/job_event.h"

namespace ringmend {

absl::Status TrainerSeat::Claim(const SettingTexts& texts) {
  SendJobEvent({JobEvent::Kind::kAttached, {settings_.rank}});
  RINGMEND_TRY(CheckAgrees(settings_, texts));
  const MutexLock lock(mutex_);
  if (!std::exchange(claimed_, true)) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat("the daemon of rank ", settings_.rank,
                                                    " already has a trainer, and serves one"));
}

std::optional<absl::Status> TrainerSeat::joined() const {
  return AwaitJoined(absl::ZeroDuration());
}

std::optional<absl::Status> TrainerSeat::AwaitJoined(absl::Duration limit) const {
  const auto known = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return joined_.has_value(); };
  const MutexLock lock(mutex_);
  changed_.wait_for(mutex_, absl::ToChronoNanoseconds(limit), known);
  return joined_;
}

Worker& TrainerSeat::worker() const {
  const MutexLock lock(mutex_);
  return *worker_;
}

void TrainerSeat::AbortWorker(const std::string& reason) {
  const MutexLock lock(mutex_);
  if (worker_ != nullptr) {
    worker_->Abort(reason);
  } else if (!abort_reason_) {
    abort_reason_ = reason;
  }
}

void TrainerSeat::Release() {
  const MutexLock lock(mutex_);
  released_ = true;
  changed_.notify_all();
  waiter_.Wake();
}

void TrainerSeat::SetWorker(Worker* worker) {
  const MutexLock lock(mutex_);
  worker_ = worker;
  if (worker_ != nullptr && abort_reason_) worker_->Abort(*abort_reason_);
}

void TrainerSeat::SetJoined(absl::Status status) {
  const MutexLock lock(mutex_);
  joined_ = std::move(status);
  changed_.notify_all();
}

bool TrainerSeat::claimed() const {
  const MutexLock lock(mutex_);
  return claimed_;
}

bool TrainerSeat::AwaitReleasedOrReadable(int fd, absl::Duration longest) {
  pollfd readable{.fd = fd, .events = POLLIN};
  waiter_.Sleep({&readable, 1}, longest).IgnoreError();
  return AwaitReleased(absl::ZeroDuration());
}

bool TrainerSeat::AwaitReleased(absl::Duration limit) const {
  const MutexLock lock(mutex_);
  return changed_.wait_for(mutex_, absl::ToChronoNanoseconds(limit),
                           [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return released_; });
}

}  // namespace ringmend
