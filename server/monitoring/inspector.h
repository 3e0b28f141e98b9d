// Shows what a worker is doing: the Inspection service of status.proto, and the metrics.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "server/group/process_group.h"

namespace ringmend {

// The part of a worker's state that its Site does not have.
struct WorkerStatus {
  std::vector<std::shared_ptr<ProcessGroup>> groups;
  absl::Status failure;
  bool gone = false;
  Epoch epoch{1};
};

class Inspector {
 public:
  // `glimpse` is called on other threads, between Start and Stop.
  static std::unique_ptr<Inspector> Make(Site& site, std::function<WorkerStatus()> worker_status);
  virtual ~Inspector() = default;

  virtual grpc::Service* service() = 0;
  // Once the site has its Control. It fails if the metrics cannot be served.
  virtual absl::Status Start() = 0;
  // Waits for the requests that are being answered, and refuses later ones.
  virtual void Stop() = 0;
};

}  // namespace ringmend
