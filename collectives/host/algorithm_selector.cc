#include "collectives/host/algorithm_selector.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "collectives/base/socket.h"
#include "collectives/host/pair_all_reduce.h"
#include "collectives/kernels.h"

namespace ringmend {
namespace {

// In a larger group, a link to every member costs more than the ring steps that it saves.
constexpr size_t kMaxDirectMembers = 8;
constexpr size_t kSmallestLentPart = size_t{256} << 10;

bool SuitsDirect(const Placement& placement, size_t members) {
  return placement.shm && members > 2 && members <= kMaxDirectMembers;
}

// For two members: sets `lend` if both have the block in shared memory. Asking costs a round trip,
// so small blocks are not asked about.
absl::Status NegotiateLending(const Plan& plan, const Peer& peer, ProgressEngine& engine,
                              bool& lend) {
  const Bytes part(plan.parts[0].in, plan.parts[0].count * SizeOf(plan.dtype));
  if (part.size() < kSmallestLentPart) return absl::OkStatus();
  const uint8_t own = peer.link->CanLend(part) ? 1 : 0;
  uint8_t other = 0;
  size_t sent = 0;
  size_t received = 0;
  RINGMEND_TRY(engine.Run([&] {
    const bool all_sent = engine.Write(peer, BytesIn(own), sent);
    return engine.Read(peer, WritableBytesIn(other), received) && all_sent;
  }));
  lend = own != 0 && other != 0;
  return absl::OkStatus();
}

}  // namespace

AlgorithmSelector::AlgorithmSelector(const Placement& placement, LinkCache& links,
                                     ProgressEngine& engine)
    : links_(links),
      engine_(engine),
      pipeline_(placement.pipeline),
      scratch_(std::make_unique_for_overwrite<std::byte[]>(pipeline_.scratch_bytes())) {
  const size_t size = placement.members.size();
  std::map<int, std::vector<size_t>> by_host;
  for (size_t index = 0; index < size; ++index) by_host[placement.hosts[index]].push_back(index);

  all_members_ = {std::vector<size_t>(size), placement.index,
                  by_host.size() == 1 && SuitsDirect(placement, size)};
  std::iota(all_members_.positions.begin(), all_members_.positions.end(), 0);
  if (by_host.size() == 1 || by_host.size() == size) return;

  const std::vector<size_t>& here = by_host[placement.hosts[placement.index]];
  intra_host_ = {here, static_cast<size_t>(std::ranges::find(here, placement.index) - here.begin()),
                 SuitsDirect(placement, here.size())};
  inter_host_rings_ = size;
  for (const auto& [host, positions] : by_host) {
    inter_host_rings_ = std::min(inter_host_rings_, positions.size());
  }
  if (intra_host_.index >= inter_host_rings_) return;
  for (const auto& [host, positions] : by_host) {
    if (&positions == &here) inter_host_.index = inter_host_.positions.size();
    inter_host_.positions.push_back(positions[intra_host_.index]);
  }
}

absl::Status AlgorithmSelector::RunAmong(const MemberSet& set, Plan plan) {
  const size_t size = set.positions.size();
  if (size == 1) return absl::OkStatus();
  plan.index = set.index;
  plan.pipeline = pipeline_;
  const auto after = [&](size_t distance) { return set.positions[(set.index + distance) % size]; };
  if (set.direct) {
    exchanges_.resize(size - 1);
    for (size_t i = 1; i < size; ++i) RINGMEND_TRY(links_.Get(after(i), exchanges_[i - 1].peer));
    return RunDirect(plan, exchanges_, scratch_.get(), engine_);
  }
  Peer next;
  Peer previous;
  RINGMEND_TRY(links_.Get(after(1), next));
  RINGMEND_TRY(links_.Get(after(size - 1), previous));
  if (size == 2 && plan.phases == Phases::kBoth && next.link->round_trip_buffers() != nullptr) {
    bool lend = false;
    RINGMEND_TRY(NegotiateLending(plan, next, engine_, lend));
    if (!lend) return RunPairAllReduce(plan, next, engine_);
  }
  return RunRing(plan, previous, next, scratch_.get(), engine_);
}

// Returns one part for each of `members`. The first `owners` parts split the block at cache-line
// boundaries, and the rest are empty.
std::span<const Part> AlgorithmSelector::Divide(MutableBytes block, DType dtype, size_t owners,
                                                size_t members) {
  const size_t lines = (block.size() + kCacheLine - 1) / kCacheLine;
  const size_t share = (lines + owners - 1) / owners * kCacheLine;
  parts_.clear();
  for (size_t index = 0; index < members; ++index) {
    const size_t start = std::min(index * share, block.size());
    std::byte* data = block.data() + start;
    parts_.push_back({data, data, std::min(share, block.size() - start) / SizeOf(dtype)});
  }
  return parts_;
}

absl::Status AlgorithmSelector::AllReduce(MutableBytes block, DType dtype, ReduceOp op) {
  const size_t size = all_members_.positions.size();
  Plan plan{.dtype = dtype, .op = op, .divisor = static_cast<int>(size)};
  if (inter_host_rings_ == 0) {
    plan.parts = Divide(block, dtype, size, size);
    return Run(plan);
  }
  plan.dtype = AccumulatorOf(dtype);
  if (plan.dtype == dtype) return HierarchicalAllReduce(block, plan);

  // Partial results pass from one ring to the next here, so widen 16-bit floats first to round them
  // only once.
  const size_t count = block.size() / SizeOf(dtype);
  const size_t bytes = count * SizeOf(plan.dtype);
  if (widened_.size() < bytes) widened_.resize(bytes);
  Widen(dtype, block.data(), widened_.data(), count);
  RINGMEND_TRY(HierarchicalAllReduce({widened_.data(), bytes}, plan));
  Narrow(dtype, widened_.data(), block.data(), count);
  return absl::OkStatus();
}

// Reduce-scatters within each host, all-reduces between hosts, and all-gathers within each host.
// The network then carries no more bytes than if every host had one member.
absl::Status AlgorithmSelector::HierarchicalAllReduce(MutableBytes block, Plan plan) {
  Plan local = plan;
  local.phases = Phases::kReduce;
  if (plan.op == ReduceOp::kAvg) local.op = ReduceOp::kSum;
  local.parts = Divide(block, plan.dtype, inter_host_rings_, intra_host_.positions.size());
  RINGMEND_TRY(RunAmong(intra_host_, local));

  if (const size_t hosts = inter_host_.positions.size(); hosts > 0) {
    const Part own = local.parts[intra_host_.index];
    plan.parts = Divide({own.out, own.count * SizeOf(plan.dtype)}, plan.dtype, hosts, hosts);
    RINGMEND_TRY(RunAmong(inter_host_, plan));
  }

  local.phases = Phases::kGather;
  local.parts = Divide(block, plan.dtype, inter_host_rings_, intra_host_.positions.size());
  return RunAmong(intra_host_, local);
}

}  // namespace ringmend
