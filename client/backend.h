// A group's way to its worker.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "collectives/call.h"
#include "ringmend/outcome.h"

namespace ringmend {

// Thread-safe.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual int rank() const = 0;
  // As they were when the group was made.
  virtual Members members() const = 0;
  virtual bool continues() const = 0;

  // Runs a call that CheckCall and CheckMemory accept, and returns when it is over.
  virtual absl::StatusOr<Outcome> Run(const Call& call) = 0;
  virtual absl::StatusOr<std::unique_ptr<Backend>> Subgroup(std::vector<int> ranks) = 0;

  // The last use of this group, apart from Abort. No call is pending in it and, if it is the whole
  // job, every subgroup has been closed.
  virtual void Close() = 0;
  virtual void Abort(const std::string& reason) = 0;
};

}  // namespace ringmend
