// The C interface's statuses, members and work.
#include <array>
#include <cmath>
#include <memory>

#include "client/c/handles.h"

namespace ringmend::c {
namespace {

struct Result {
  absl::StatusCode code;
  const char* text;
};

// Indexed by ringmendResult_t.
constexpr std::array<Result, ringmendSystemError + 1> kResults = {{
    {absl::StatusCode::kOk, "success"},
    {absl::StatusCode::kUnavailable, "a peer was lost"},
    {absl::StatusCode::kDeadlineExceeded, "a peer was late"},
    {absl::StatusCode::kFailedPrecondition, "the ranks disagree"},
    {absl::StatusCode::kAborted, "this rank is out of the job"},
    {absl::StatusCode::kInvalidArgument, "invalid argument"},
    {absl::StatusCode::kCancelled, "cancelled"},
    {absl::StatusCode::kResourceExhausted, "out of resources"},
    {absl::StatusCode::kUnknown, "system error"},
}};

ringmendStatus* const kOutOfMemory =
    new ringmendStatus{ringmendResourceExhausted, "it is out of memory"};

}  // namespace

ringmendStatus_t NewStatus(const absl::Status& status) noexcept {
  if (status.ok()) return nullptr;
  if (absl::IsResourceExhausted(status) && status.message().empty()) return kOutOfMemory;
  const auto* found =
      std::ranges::find(kResults.begin(), kResults.end() - 1, status.code(), &Result::code);
  try {
    return new ringmendStatus{static_cast<int>(found - kResults.begin()),
                              std::string(status.message()), LostRanks(status)};
  } catch (const std::bad_alloc&) {
    return kOutOfMemory;
  }
}

absl::Status Deliver(const absl::StatusOr<Outcome>& outcome, ringmendMembers_t* members) {
  if (outcome.ok() && members != nullptr) *members = new ringmendMembers{outcome->members};
  return outcome.status();
}

extern "C" {

const char* ringmendGetVersion() { return RINGMEND_VERSION; }

const char* ringmendGetErrorString(ringmendResult_t result) {
  return result >= 0 && result < std::ssize(kResults) ? kResults[result].text : "unknown result";
}

ringmendResult_t ringmendStatusCode(ringmendStatus_t status) {
  return status != nullptr ? status->code : ringmendSuccess;
}

const char* ringmendStatusMessage(ringmendStatus_t status) {
  return status != nullptr ? status->message.c_str() : "";
}

const int* ringmendStatusRanks(ringmendStatus_t status, size_t* count) {
  if (count != nullptr) *count = status != nullptr ? status->ranks.size() : 0;
  return status != nullptr ? status->ranks.data() : nullptr;
}

void ringmendStatusFree(ringmendStatus_t status) {
  if (status != kOutOfMemory) delete status;
}

const int* ringmendMembersRanks(ringmendMembers_t members, size_t* count) {
  if (count != nullptr) *count = members != nullptr ? members->members.size() : 0;
  return members != nullptr ? std::to_address(members->members.begin()) : nullptr;
}

void ringmendMembersFree(ringmendMembers_t members) { delete members; }

ringmendStatus_t ringmendWorkWait(ringmendWork_t work, ringmendMembers_t* members) {
  if (members != nullptr) *members = nullptr;
  return Guarded([&] {
    RINGMEND_TRY(Require(work, "work"));
    return Deliver(work->work.Wait(), members);
  });
}

ringmendStatus_t ringmendWorkDone(ringmendWork_t work, double seconds, int* done) {
  return Guarded([&] {
    RINGMEND_TRY(Require(work, "work"));
    RINGMEND_TRY(Require(done, "done"));
    if (std::isnan(seconds)) return absl::InvalidArgumentError("seconds is not a number");
    *done = work->work.Done(absl::Seconds(seconds)) ? 1 : 0;
    return absl::OkStatus();
  });
}

ringmendStatus_t ringmendWorkOnDone(ringmendWork_t work, ringmendCallback_t callback,
                                    void* context) {
  return Guarded([&] {
    RINGMEND_TRY(Require(work, "work"));
    RINGMEND_TRY(Require(callback, "callback"));
    work->work.OnDone([callback, context](const absl::StatusOr<Outcome>& outcome) {
      if (outcome.ok()) {
        ringmendMembers members{outcome->members};
        return callback(nullptr, &members, context);
      }
      ringmendStatus_t status = NewStatus(outcome.status());
      callback(status, nullptr, context);
      ringmendStatusFree(status);
    });
    return absl::OkStatus();
  });
}

void ringmendWorkDestroy(ringmendWork_t work) { delete work; }

}  // extern "C"
}  // namespace ringmend::c
