#include "collectives/host/ring.h"

#include <algorithm>

#include "collectives/kernels.h"

namespace ringmend {
namespace {

// One segment crossing one link.
struct Message {
  size_t step = 0;
  const Part* part = nullptr;
  size_t first = 0;  // In elements.
  size_t count = 0;
};

// Every member numbers its messages in the same way: a window of segments takes the first step,
// then the second, and so on, before the next window starts. So message i that a member sends
// carries the segment that it received as message i - window, except in the first step.
class Ring {
 public:
  Ring(const Plan& plan, const Peer& previous, const Peer& next, std::byte* scratch,
       ProgressEngine& engine)
      : plan_(plan),
        previous_(previous),
        next_(next),
        scratch_(scratch),
        engine_(engine),
        size_(plan.parts.size()),
        first_step_(plan.phases == Phases::kGather ? size_ - 1 : 0),
        steps_((plan.phases == Phases::kBoth ? 2 : 1) * (size_ - 1)),
        window_(plan.pipeline.window),
        element_(SizeOf(plan.dtype)),
        partial_(SizeOf(AccumulatorOf(plan.dtype))),
        segment_(plan.pipeline.segment_bytes / partial_) {
    const size_t longest = std::ranges::max(plan.parts, {}, &Part::count).count;
    const size_t batch = window_ * segment_;
    messages_ = (longest + batch - 1) / batch * steps_ * window_;
  }

  bool Step() {
    while (sent_ < messages_ && Send()) ++sent_;
    while (received_ < messages_ && Receive()) {
      // Forward what has just arrived while it is still in the cache.
      ++received_;
      while (sent_ < messages_ && Send()) ++sent_;
    }
    return sent_ == messages_ && received_ == messages_;
  }

 private:
  // What the member at position `sender` sends as message `number`.
  Message MessageOf(size_t sender, size_t number) const {
    const size_t step = first_step_ + number / window_ % steps_;
    const size_t segment = number / window_ / steps_ * window_ + number % window_;
    const Part& part = plan_.parts[(sender + 2 * size_ - 1 - step) % size_];
    const size_t first = std::min(segment * segment_, part.count);
    return {step, &part, first, std::min(segment_, part.count - first)};
  }

  // The scratch slot that holds the partial result of received message `number` until it has been
  // forwarded.
  std::byte* SlotOf(size_t number) const {
    return scratch_ + number % (2 * window_) * plan_.pipeline.segment_bytes;
  }

  bool Send() {
    const Message message = MessageOf(plan_.index, sent_);
    if (message.count == 0) return true;
    if (message.step > first_step_ && received_ + window_ <= sent_) return false;
    bool done = false;
    if (message.step > 0 && message.step < size_ - 1) {
      done = engine_.Write(next_, {SlotOf(sent_ - window_), message.count * partial_}, send_at_);
    } else {
      const std::byte* data = message.step == first_step_ ? message.part->in : message.part->out;
      done = engine_.Lend(next_, {data + message.first * element_, message.count * element_},
                          send_at_);
    }
    if (done) send_at_ = 0;
    return done;
  }

  bool Receive() {
    const Message message = MessageOf(plan_.index + size_ - 1, received_);
    if (message.count == 0) return true;
    bool done = false;
    if (message.step >= size_ - 1) {
      const MutableBytes out(message.part->out + message.first * element_,
                             message.count * element_);
      if (receive_at_ == 0) plan_.BeforeWrite(out.data(), out.size());
      const bool is_forwarded = message.step < 2 * size_ - 3;
      done = engine_.Read(previous_, out, receive_at_, plan_.past_cache && !is_forwarded);
    } else {
      done = Reduce(message);
    }
    if (done) receive_at_ = 0;
    return done;
  }

  bool Reduce(const Message& message) {
    const Reduction reduction{plan_.dtype, plan_.op, /*first=*/message.step == 0,
                              /*last=*/message.step == size_ - 2, plan_.divisor};
    // The scratch slot still holds a result that has not been forwarded.
    if (!reduction.last && sent_ + window_ <= received_) return false;
    const std::byte* own = message.part->in + message.first * element_;
    std::byte* out =
        reduction.last ? message.part->out + message.first * element_ : SlotOf(received_);
    const size_t out_element = reduction.last ? element_ : partial_;
    return engine_.Receive(
        previous_, reduction.first ? element_ : partial_, message.count, receive_at_, split_,
        [&](const std::byte* partial, size_t first, size_t count) {
          if (reduction.last) plan_.BeforeWrite(out + first * element_, count * element_);
          Combine(reduction, partial, own + first * element_, out + first * out_element, count);
        });
  }

  const Plan& plan_;
  const Peer previous_;
  const Peer next_;
  std::byte* const scratch_;
  ProgressEngine& engine_;
  const size_t size_;
  const size_t first_step_;
  const size_t steps_;
  const size_t window_;
  const size_t element_;
  const size_t partial_;  // The size of an element of a partial result.
  const size_t segment_;  // In elements.
  size_t messages_ = 0;

  size_t sent_ = 0;
  size_t received_ = 0;
  size_t send_at_ = 0;
  size_t receive_at_ = 0;
  SplitElement split_{};
};

}  // namespace

absl::Status RunRing(const Plan& plan, const Peer& previous, const Peer& next, std::byte* scratch,
                     ProgressEngine& engine) {
  Ring ring(plan, previous, next, scratch, engine);
  return engine.Run([&] { return ring.Step(); });
}

}  // namespace ringmend
