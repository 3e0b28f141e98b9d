// Reserves a free TCP port until a server listens on it.
#pragma once

#include "absl/status/statusor.h"
#include "collectives/base/fd.h"

namespace ringmend {

// A TCP port that is bound but not listened on. While this object lives, the kernel gives the port
// to no one who asks for a free one, yet a server that names it and sets SO_REUSEADDR, as gRPC and
// PyTorch do, can listen on it, and do so again after a restart.
class ReservedPort {
 public:
  static absl::StatusOr<ReservedPort> Take();

  int number() const { return number_; }

 private:
  ReservedPort() = default;

  Fd socket_;
  int number_ = 0;
};

}  // namespace ringmend
