// Chooses the algorithm for a block. The choice depends on placement alone, never on timing, so
// that a job gives the same bits in every run.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "collectives/host/direct.h"
#include "collectives/host/link_cache.h"
#include "collectives/host/ring.h"

namespace ringmend {

struct Placement {
  Members members;
  size_t index = 0;        // Of this member.
  std::vector<int> hosts;  // For each member, a number that is equal for those on one host.
  bool shm = false;        // Whether members on one host have shm links.
  bool may_spin = false;   // See ProgressEngine.
  Pipeline pipeline;
};

// In each method, memory may still be lent when it returns.
class AlgorithmSelector {
 public:
  AlgorithmSelector(const Placement& placement, LinkCache& links, ProgressEngine& engine);

  // Among all members.
  absl::Status Run(const Plan& plan) { return RunAmong(everyone_, plan); }
  absl::Status AllReduce(MutableBytes block, DType dtype, ReduceOp op);

 private:
  // Some of the members, with this one at `index`.
  struct Circle {
    std::vector<size_t> positions;
    size_t index = 0;
    bool direct = false;
  };

  absl::Status RunAmong(const Circle& circle, Plan plan);
  absl::Status AllReduceByHost(MutableBytes block, Plan plan);
  std::span<const Part> Divide(MutableBytes block, DType dtype, size_t owners, size_t members);

  LinkCache& links_;
  ProgressEngine& engine_;
  const Pipeline pipeline_;
  Circle everyone_;
  // With several hosts, of which one at least has several members: those on this host, and one from
  // each host. Only the first `lanes_` members on each host are in a circle of the second kind.
  Circle host_;
  Circle lane_;
  size_t lanes_ = 0;

  const std::unique_ptr<std::byte[]> scratch_;
  std::vector<std::byte> widened_;
  std::vector<Part> parts_;
  std::vector<Trade> trades_;
};

}  // namespace ringmend
