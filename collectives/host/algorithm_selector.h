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
  size_t index = 0;        // This member's position in `members`.
  std::vector<int> hosts;  // For each member, a number that is equal for those on one host.
  bool shm = false;        // Whether members on one host have shm links.
  Pipeline pipeline;
};

// Links may still refer to lent memory (see Link::Lend) when a method returns.
class AlgorithmSelector {
 public:
  AlgorithmSelector(const Placement& placement, LinkCache& links, ProgressEngine& engine);

  // Runs `plan` among all members.
  absl::Status Run(const Plan& plan) { return RunAmong(all_members_, plan); }
  absl::Status AllReduce(MutableBytes block, DType dtype, ReduceOp op);

 private:
  // The positions of the members that run one algorithm together. This member is
  // `positions[index]`.
  struct MemberSet {
    std::vector<size_t> positions;
    size_t index = 0;
    bool direct = false;
  };

  absl::Status RunAmong(const MemberSet& set, Plan plan);
  absl::Status HierarchicalAllReduce(MutableBytes block, Plan plan);
  std::span<const Part> Divide(MutableBytes block, DType dtype, size_t owners, size_t members);

  LinkCache& links_;
  ProgressEngine& engine_;
  const Pipeline pipeline_;
  MemberSet all_members_;
  // These are for the hierarchical all-reduce, which is used when there are several hosts and at
  // least one has several members. `intra_host_` is the members on this host, and `inter_host_` has
  // one member from each host. There are `inter_host_rings_` such sets, formed by the first members
  // on each host. On the remaining members, `inter_host_` is empty.
  MemberSet intra_host_;
  MemberSet inter_host_;
  size_t inter_host_rings_ = 0;

  const std::unique_ptr<std::byte[]> scratch_;
  std::vector<std::byte> widened_;
  std::vector<Part> parts_;
  std::vector<PeerExchange> exchanges_;
};

}  // namespace ringmend
