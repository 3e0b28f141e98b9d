// One connection to a daemon, with its shared memory. It serves one request at a time.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/daemon/gpu_export.h"
#include "collectives/base/message_socket.h"
#include "collectives/base/waiter.h"
#include "collectives/call.h"
#include "collectives/shm/region.h"
#include "ringmend/v1/local.pb.h"

namespace ringmend {

// What the daemon answered.
absl::StatusOr<Outcome> OutcomeOf(const v1::local::Done& done);

// An error means that the daemon gave no answer, and that the session is of no further use. The
// call's tensors are the caller's again all the same.
class Session {
 public:
  static absl::StatusOr<std::unique_ptr<Session>> Open(const std::string& socket, uint64_t key);

  absl::Status Ask(const v1::local::Request& request);
  absl::Status Run(uint64_t group, const Call& call, int rank);
  // After either has succeeded.
  const v1::local::Done& done() const { return reply_.done(); }

  // For any thread.
  void Abort(const absl::Status& cause) { waiter_.Abort(cause); }

 private:
  Session(Fd socket, std::shared_ptr<Region> staging);

  absl::Status Send(const v1::local::Request& request, int attached = -1);
  absl::Status Receive();
  absl::Status Encode(uint64_t group, const Call& call, int rank);
  absl::Status Share(const std::shared_ptr<Region>& region);
  absl::Status Converse(const Call& call, int rank);
  absl::Status Swap(const Call& call, int rank);

  MessageSocket wire_;
  Waiter waiter_;
  const std::shared_ptr<Region> staging_;
  std::map<uint64_t, std::weak_ptr<Region>> shared_;  // What the daemon has mapped, by id.

  v1::local::Request request_;
  v1::local::Reply reply_;
  std::string bytes_;
  GpuExport gpu_export_;
  // For each tensor of the call, where the daemon finds it: in a shared buffer, whole in staging,
  // or, with null, page by page.
  std::vector<std::shared_ptr<Region>> homes_;
};

}  // namespace ringmend
