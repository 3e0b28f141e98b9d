// A call that came through the Collectives service, whose tensors the daemon holds.
#pragma once

#include <cstddef>
#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "collectives/base/bytes.h"
#include "collectives/call.h"
#include "ringmend/v1/collectives.pb.h"

namespace ringmend {

class ServiceCall {
 public:
  // Checks the call for `rank`, and allocates nothing. Every error is INVALID_ARGUMENT.
  static absl::StatusOr<ServiceCall> Parse(const v1::CallSpec& spec, int rank,
                                           const Members& members);

  const Call& call() const { return call_; }
  // Of all its tensors.
  size_t bytes() const;
  absl::Status Allocate();

  // Takes the next bytes of the input.
  absl::Status Feed(absl::string_view data);
  // Fails unless all of it has come.
  absl::Status CheckFed() const;
  // The next bytes of the output; none at its end.
  std::string Drain(size_t most);

 private:
  ServiceCall(Call call, int rank) : call_(std::move(call)), rank_(rank) {}
  absl::Status WrongSize(absl::string_view got) const;

  Call call_;
  int rank_;
  std::vector<std::unique_ptr<void, void (*)(void*)>> memory_;
  std::deque<MutableBytes> unfed_;  // None is empty.
  std::deque<MutableBytes> undrained_;
  size_t wanted_ = 0;
  size_t fed_ = 0;
};

}  // namespace ringmend
