#include "collectives/striped_link.h"

#include <sys/epoll.h>

#include <algorithm>
#include <cerrno>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "collectives/base/fd.h"

namespace ringmend {
namespace {

class StripedLink final : public Link {
 public:
  StripedLink(std::vector<std::unique_ptr<Link>> streams, Fd epoll)
      : streams_(std::move(streams)), epoll_(std::move(epoll)) {}

  size_t Write(Bytes bytes) override {
    const size_t done = Move(bytes, written_, &Link::Write);
    write_is_blocked_ = done < bytes.size();
    return done;
  }

  size_t Read(MutableBytes out) override { return Move(out, read_, &Link::Read); }

  Bytes Peek(size_t most) override {
    return StreamAt(read_).Peek(std::min(most, LeftOfStripe(read_)));
  }

  bool Consume(size_t size) override {
    return StreamAt(std::exchange(read_, read_ + size)).Consume(size);
  }

  // A peer that closes ends some streams while its last bytes are still on their way in others. So
  // a stream's end counts only once this link needs that stream.
  bool Broken() override {
    return StreamAt(read_).Broken() || (write_is_blocked_ && StreamAt(written_).Broken());
  }

  absl::Status Exhaustion() const override {
    absl::Status first;
    for (const std::unique_ptr<Link>& stream : streams_) first.Update(stream->Exhaustion());
    return first;
  }

  std::optional<pollfd> Arm(Interest interest) override {
    Link& reader = StreamAt(read_);
    Link& writer = StreamAt(written_);
    if (!interest.write || &reader == &writer) return ArmStream(reader, interest);
    if (!interest.read) return ArmStream(writer, interest);
    const std::optional<pollfd> readable = ArmStream(reader, {.read = true});
    const std::optional<pollfd> writable = ArmStream(writer, {.write = true});
    // If epoll refuses a descriptor, the caller tries its transfers again instead of sleeping.
    if (!readable || !writable || !Watch(*readable) || !Watch(*writable)) return std::nullopt;
    return pollfd{.fd = epoll_.get(), .events = POLLIN};
  }

  void Disarm() override {
    for (const int fd : watched_) epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, fd, nullptr);
    for (Link* stream : armed_) stream->Disarm();
    watched_.clear();
    armed_.clear();
  }

  bool RewardsSpinning() const override {
    return std::ranges::all_of(streams_, [](const auto& each) { return each->RewardsSpinning(); });
  }

  const char* kind() const override { return streams_.front()->kind(); }

 private:
  static size_t LeftOfStripe(uint64_t position) { return kStripeBytes - position % kStripeBytes; }

  Link& StreamAt(uint64_t position) const {
    return *streams_[position / kStripeBytes % streams_.size()];
  }

  // Reads or writes stripe after stripe from `position` on, until a stream moves nothing.
  template <typename Span>
  size_t Move(Span bytes, uint64_t& position, size_t (Link::*move)(Span)) {
    size_t done = 0;
    while (done < bytes.size()) {
      const size_t most = std::min(bytes.size() - done, LeftOfStripe(position));
      const size_t moved = (StreamAt(position).*move)(bytes.subspan(done, most));
      if (moved == 0) break;
      done += moved;
      position += moved;
    }
    return done;
  }

  std::optional<pollfd> ArmStream(Link& stream, Interest interest) {
    armed_.push_back(&stream);
    return stream.Arm(interest);
  }

  bool Watch(pollfd fd) {
    static_assert(POLLIN == EPOLLIN && POLLOUT == EPOLLOUT);
    epoll_event event{.events = static_cast<uint16_t>(fd.events), .data = {}};
    if (epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, fd.fd, &event) != 0) return false;
    watched_.push_back(fd.fd);
    return true;
  }

  const std::vector<std::unique_ptr<Link>> streams_;
  const Fd epoll_;  // Joins two streams' descriptors into the one that Arm returns.
  uint64_t written_ = 0;
  uint64_t read_ = 0;
  bool write_is_blocked_ = false;
  absl::InlinedVector<Link*, 2> armed_;
  absl::InlinedVector<int, 2> watched_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Link>> NewStripedLink(std::vector<std::unique_ptr<Link>> streams) {
  Fd epoll(epoll_create1(EPOLL_CLOEXEC));
  if (!epoll) return absl::ErrnoToStatus(errno, "it cannot join the streams of a link");
  return std::make_unique<StripedLink>(std::move(streams), std::move(epoll));
}

}  // namespace ringmend
