// One connection to a daemon, with its shared memory. It serves one request at a time.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/daemon/gpu_export.h"
#include "collectives/base/waiter.h"
#include "collectives/call.h"
#include "collectives/shm/region.h"
#include "ipc/session_channel.h"
#include "ringmend/v1/local.pb.h"

namespace ringmend {

// The members or the error in the daemon's final reply.
absl::StatusOr<Outcome> OutcomeOf(const v1::local::Done& done);
// Fills in all of `run` but its tensors.
void EncodeHeader(uint64_t group, const Call& call, v1::local::Run& run);

// An error from a method means that the daemon did not answer, and the session is then unusable.
// Even so, the daemon can no longer write to the call's tensors.
class Session {
 public:
  static absl::StatusOr<std::unique_ptr<Session>> Open(const std::string& path, uint64_t key);

  absl::Status RoundTrip(const v1::local::Request& request);
  absl::Status Run(uint64_t group, const Call& call, int rank);
  // The daemon's answer, after RoundTrip or Run has succeeded.
  const v1::local::Done& done() const { return reply_.done(); }

  // Makes the pending request fail with `cause`. Thread-safe.
  void Abort(const absl::Status& cause) { waiter_.Abort(cause); }

 private:
  Session(Fd path, std::shared_ptr<Region> staging);

  absl::Status Send(const v1::local::Request& request, int file = -1);
  absl::Status Receive(bool spins);
  absl::Status Encode(uint64_t group, const Call& call, int rank);
  absl::Status Share(const std::shared_ptr<Region>& region);
  absl::Status SendAndAwaitDone(const Call& call, int rank);
  absl::Status ServePaging(const Call& call, int rank);

  MessageSocket socket_;
  Waiter waiter_;
  const std::shared_ptr<Region> staging_;
  SessionChannel channel_;
  std::map<uint64_t, std::weak_ptr<Region>> shared_;  // Regions that the daemon has mapped, by id.

  v1::local::Request request_;
  v1::local::Reply reply_;
  std::string bytes_;
  GpuExport gpu_export_;
  // The region that holds each tensor of the current call: a buffer from Group::Empty, `staging_`,
  // or null if the daemon asks for the tensor page by page.
  std::vector<std::shared_ptr<Region>> regions_;
};

}  // namespace ringmend
