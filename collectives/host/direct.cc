#include "collectives/host/direct.h"

#include <algorithm>

#include "collectives/kernels.h"
#include "collectives/types.h"

namespace ringmend {
namespace {

// Small enough for the running result to stay in the cache while each peer's input is added.
constexpr size_t kSliceBytes = size_t{128} << 10;

// Adds the peers' inputs to this member's part, a slice at a time and always in the same order.
class Collector {
 public:
  Collector(const Plan& plan, std::span<const Trade> trades, std::byte* scratch,
            ProgressEngine& engine)
      : plan_(plan), trades_(trades), scratch_(scratch), engine_(engine) {}

  bool Turn() {
    const Part& part = plan_.parts[plan_.index];
    const size_t element = SizeOf(plan_.dtype);
    const size_t partial = SizeOf(AccumulatorOf(plan_.dtype));
    while (start_ < part.count) {
      const size_t slice = std::min(std::min(kSliceBytes, plan_.pipeline.scratch_bytes()) / partial,
                                    part.count - start_);
      const Reduction reduction{plan_.dtype, plan_.op, /*first=*/source_ == 0,
                                /*last=*/source_ == trades_.size() - 1, plan_.divisor};
      const auto add = [&](const std::byte* theirs, size_t first, size_t count) {
        std::byte* running = scratch_ + first * partial;
        const size_t offset = (start_ + first) * element;
        Combine(reduction, reduction.first ? part.in + offset : running, theirs,
                reduction.last ? part.out + offset : running, count);
      };
      if (!engine_.Receive(trades_[source_].peer, element, slice, at_, splinter_, add))
        return false;
      at_ = 0;
      source_ = (source_ + 1) % trades_.size();
      if (source_ == 0) start_ += slice;
    }
    return true;
  }

 private:
  const Plan& plan_;
  const std::span<const Trade> trades_;
  std::byte* const scratch_;
  ProgressEngine& engine_;
  size_t start_ = 0;
  size_t source_ = 0;
  size_t at_ = 0;
  Splinter splinter_{};
};

bool TradeOnce(std::span<Trade> trades, ProgressEngine& engine) {
  bool done = true;
  for (Trade& trade : trades) {
    done &= engine.Lend(trade.peer, trade.give, trade.given);
    done &= engine.Read(trade.peer, trade.take, trade.taken);
  }
  return done;
}

}  // namespace

absl::Status RunTrades(std::span<Trade> trades, ProgressEngine& engine) {
  return engine.Run([&] { return TradeOnce(trades, engine); });
}

absl::Status RunDirect(const Plan& plan, std::span<Trade> trades, std::byte* scratch,
                       ProgressEngine& engine) {
  const size_t element = SizeOf(plan.dtype);
  const auto part_of = [&](size_t trade) -> const Part& {
    return plan.parts[(plan.index + 1 + trade) % plan.parts.size()];
  };
  if (plan.phases != Phases::kGather) {
    for (size_t i = 0; i < trades.size(); ++i) {
      trades[i] = {trades[i].peer, {part_of(i).in, part_of(i).count * element}};
    }
    Collector collector(plan, trades, scratch, engine);
    RINGMEND_TRY(engine.Run([&] {
      const bool given = TradeOnce(trades, engine);
      return collector.Turn() && given;
    }));
  }
  if (plan.phases == Phases::kReduce) return absl::OkStatus();
  const Part& own = plan.parts[plan.index];
  const Bytes result(plan.phases == Phases::kGather ? own.in : own.out, own.count * element);
  for (size_t i = 0; i < trades.size(); ++i) {
    trades[i] = {trades[i].peer, result, {part_of(i).out, part_of(i).count * element}};
  }
  return RunTrades(trades, engine);
}

}  // namespace ringmend
