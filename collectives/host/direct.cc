#include "collectives/host/direct.h"

#include <algorithm>

#include "collectives/kernels.h"

namespace ringmend {
namespace {

// Small enough for the running result to stay in the cache while each peer's input is added.
constexpr size_t kSliceBytes = size_t{128} << 10;

// Adds the peers' inputs to this member's part, a slice at a time and always in the same order.
class PartReducer {
 public:
  PartReducer(const Plan& plan, std::span<const PeerExchange> exchanges, std::byte* scratch,
              ProgressEngine& engine)
      : plan_(plan), exchanges_(exchanges), scratch_(scratch), engine_(engine) {}

  bool Step() {
    const Part& part = plan_.parts[plan_.index];
    const size_t element = SizeOf(plan_.dtype);
    const size_t partial = SizeOf(AccumulatorOf(plan_.dtype));
    while (start_ < part.count) {
      const size_t slice = std::min(std::min(kSliceBytes, plan_.pipeline.scratch_bytes()) / partial,
                                    part.count - start_);
      const Reduction reduction{plan_.dtype, plan_.op, /*first=*/source_ == 0,
                                /*last=*/source_ == exchanges_.size() - 1, plan_.divisor};
      const auto add = [&](const std::byte* theirs, size_t first, size_t count) {
        std::byte* running = scratch_ + first * partial;
        const size_t offset = (start_ + first) * element;
        if (reduction.last) plan_.BeforeWrite(part.out + offset, count * element);
        Combine(reduction, reduction.first ? part.in + offset : running, theirs,
                reduction.last ? part.out + offset : running, count);
      };
      const Peer& peer = exchanges_[source_].peer;
      if (!engine_.Receive(peer, element, slice, at_, split_, add)) return false;
      at_ = 0;
      source_ = (source_ + 1) % exchanges_.size();
      if (source_ == 0) start_ += slice;
    }
    return true;
  }

 private:
  const Plan& plan_;
  const std::span<const PeerExchange> exchanges_;
  std::byte* const scratch_;
  ProgressEngine& engine_;
  size_t start_ = 0;
  size_t source_ = 0;
  size_t at_ = 0;
  SplitElement split_{};
};

}  // namespace

absl::Status RunDirect(const Plan& plan, std::span<PeerExchange> exchanges, std::byte* scratch,
                       Multicast& multicast, ProgressEngine& engine) {
  const size_t element = SizeOf(plan.dtype);
  const auto part_of = [&](size_t exchange) -> const Part& {
    return plan.parts[(plan.index + 1 + exchange) % plan.parts.size()];
  };
  if (plan.phases != Phases::kGather) {
    for (size_t i = 0; i < exchanges.size(); ++i) {
      exchanges[i] = {exchanges[i].peer, {part_of(i).in, part_of(i).count * element}};
    }
    PartReducer reducer(plan, exchanges, scratch, engine);
    RINGMEND_TRY(engine.Run([&] {
      const bool sent = AdvanceExchanges(exchanges, engine);
      return reducer.Step() && sent;
    }));
  }
  if (plan.phases == Phases::kReduce) return absl::OkStatus();
  const Part& own = plan.parts[plan.index];
  const Bytes result(plan.phases == Phases::kGather ? own.in : own.out, own.count * element);
  for (size_t i = 0; i < exchanges.size(); ++i) {
    exchanges[i] = {
        exchanges[i].peer, {}, {part_of(i).out, part_of(i).count * element}, plan.past_cache};
    plan.BeforeWrite(part_of(i).out, part_of(i).count * element);
  }
  return multicast.Run(result, exchanges, engine);
}

}  // namespace ringmend
