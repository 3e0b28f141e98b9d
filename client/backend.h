// How a group reaches its worker: by function call (embedded) or over a socket (daemon).
#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "collectives/pending_transfer.h"
#include "ringmend/outcome.h"

namespace ringmend {

// Thread-safe.
class Backend {
 public:
  Backend(int rank, Members members, bool continues)
      : rank_(rank), members_(std::move(members)), continues_(continues) {}
  virtual ~Backend() = default;

  int rank() const { return rank_; }
  const Members& members() const { return members_; }  // When the group was created.
  bool continues() const { return continues_; }        // Whether on-failure is `continue`.

  // Runs a call that CheckCall and CheckMemory accept, and returns when it is over.
  virtual absl::StatusOr<Outcome> Run(const Call& call) = 0;
  virtual absl::StatusOr<std::unique_ptr<Backend>> Subgroup(std::vector<int> ranks) = 0;

  // See Worker::BeginClose. It may be repeated as calls end.
  virtual void BeginClose(const std::vector<PendingTransfer>& pending) = 0;
  // Only the aborts may be called afterwards. No call may be pending, and the subgroups must be
  // closed before the world group.
  virtual void Close() = 0;
  // Takes this rank out of the job.
  virtual void Abort(const std::string& reason) = 0;
  // Fails the calls of this subgroup alone, on all its members.
  virtual void AbortSubgroup() = 0;

 private:
  const int rank_;
  const Members members_;
  const bool continues_;
};

}  // namespace ringmend
