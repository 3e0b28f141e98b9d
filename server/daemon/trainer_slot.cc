#include "server/daemon/trainer_slot.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "collectives/base/errors.h"

namespace ringmend {

absl::Status TrainerSlot::Claim(const SettingTexts& texts) {
  RINGMEND_TRY(CheckAgrees(settings_, texts));
  absl::MutexLock lock(&mutex_);
  if (!std::exchange(claimed_, true)) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat("the daemon of rank ", settings_.rank,
                                                    " already has a trainer, and serves one"));
}

std::optional<absl::Status> TrainerSlot::joined() const {
  return AwaitJoined(absl::ZeroDuration());
}

std::optional<absl::Status> TrainerSlot::AwaitJoined(absl::Duration patience) const {
  const auto known = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return joined_.has_value(); };
  absl::MutexLock lock(&mutex_);
  mutex_.AwaitWithTimeout(absl::Condition(&known), patience);
  return joined_;
}

Worker& TrainerSlot::worker() const {
  absl::MutexLock lock(&mutex_);
  return *worker_;
}

void TrainerSlot::Lose(const std::string& reason) {
  absl::MutexLock lock(&mutex_);
  if (worker_ != nullptr) {
    worker_->Abort(reason);
  } else if (!lost_) {
    lost_ = reason;
  }
}

void TrainerSlot::Vacate() {
  absl::MutexLock lock(&mutex_);
  vacated_ = true;
  bell_.Wake();
}

void TrainerSlot::SetWorker(Worker* worker) {
  absl::MutexLock lock(&mutex_);
  worker_ = worker;
  if (worker_ != nullptr && lost_) worker_->Abort(*lost_);
}

void TrainerSlot::SetJoined(absl::Status status) {
  absl::MutexLock lock(&mutex_);
  joined_ = std::move(status);
}

bool TrainerSlot::claimed() const {
  absl::MutexLock lock(&mutex_);
  return claimed_;
}

bool TrainerSlot::Doze(int fd, absl::Duration longest) {
  pollfd readable{.fd = fd, .events = POLLIN};
  bell_.Sleep({&readable, 1}, longest).IgnoreError();
  return AwaitVacated(absl::ZeroDuration());
}

bool TrainerSlot::AwaitVacated(absl::Duration patience) const {
  absl::MutexLock lock(&mutex_);
  return mutex_.AwaitWithTimeout(absl::Condition(&vacated_), patience);
}

}  // namespace ringmend
