// Lets a node whose launcher was started again come back to a job under on-failure=continue.
#pragma once

#include <future>

#include "cli/launch/job.h"
#include "cli/launch/job_events.h"
#include "cli/launch/rank_processes.h"

namespace ringmend {

// While all ranks of some other node are lost, this node repeats the rendezvous on a thread. A new
// launcher for that node meets the others there as it would at the start, and so learns their
// addresses. Its workers then find the job running, and join it as replacements.
//
// Only one may exist at a time.
class RejoinRendezvous {
 public:
  explicit RejoinRendezvous(Job& job) : job_(job) {}
  ~RejoinRendezvous();

  // Starts or cancels the rendezvous, and gives the job its result. It does not block.
  void Update(const JobEvents& events);

 private:
  bool SomeNodeIsLost(const JobEvents& events) const;

  Job& job_;
  std::future<absl::StatusOr<AddressTable>> meeting_;
  absl::Duration next_start_;
  absl::Duration last_needed_;
};

}  // namespace ringmend
