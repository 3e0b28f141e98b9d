#include "server/seat.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "collectives/errors.h"

namespace ringmend {

absl::Status Seat::Claim(const SettingTexts& texts) {
  RINGMEND_TRY(CheckAgrees(settings_, texts));
  absl::MutexLock lock(&mutex_);
  if (!std::exchange(claimed_, true)) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat("the daemon of rank ", settings_.rank,
                                                    " already has a trainer, and serves one"));
}

std::optional<absl::Status> Seat::joined() const { return AwaitJoined(absl::ZeroDuration()); }

std::optional<absl::Status> Seat::AwaitJoined(absl::Duration patience) const {
  const auto known = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return joined_.has_value(); };
  absl::MutexLock lock(&mutex_);
  mutex_.AwaitWithTimeout(absl::Condition(&known), patience);
  return joined_;
}

Worker& Seat::worker() const {
  absl::MutexLock lock(&mutex_);
  return *worker_;
}

void Seat::Lose(const std::string& reason) {
  absl::MutexLock lock(&mutex_);
  if (worker_ != nullptr) {
    worker_->Abort(reason);
  } else if (!lost_) {
    lost_ = reason;
  }
}

void Seat::Vacate() {
  absl::MutexLock lock(&mutex_);
  vacated_ = true;
  bell_.Nudge();
}

void Seat::SetWorker(Worker* worker) {
  absl::MutexLock lock(&mutex_);
  worker_ = worker;
  if (worker_ != nullptr && lost_) worker_->Abort(*lost_);
}

void Seat::SetJoined(absl::Status status) {
  absl::MutexLock lock(&mutex_);
  joined_ = std::move(status);
}

bool Seat::claimed() const {
  absl::MutexLock lock(&mutex_);
  return claimed_;
}

bool Seat::Doze(int fd, absl::Duration longest) {
  pollfd readable{.fd = fd, .events = POLLIN};
  bell_.Sleep({&readable, 1}, longest).IgnoreError();
  return AwaitVacated(absl::ZeroDuration());
}

bool Seat::AwaitVacated(absl::Duration patience) const {
  absl::MutexLock lock(&mutex_);
  return mutex_.AwaitWithTimeout(absl::Condition(&vacated_), patience);
}

}  // namespace ringmend
