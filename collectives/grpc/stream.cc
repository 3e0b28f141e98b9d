#include "collectives/grpc/stream.h"

#include <sys/eventfd.h>

#include <algorithm>
#include <utility>

namespace ringmend {
namespace {

constexpr size_t kWindow = size_t{4} << 20;
// Less than this waits for a frame that is sent anyway.
constexpr size_t kCreditWorthSending = kWindow / 2;

}  // namespace

// The side of a stream that its user sees.
class Stream::Handle final : public Link {
 public:
  explicit Handle(std::shared_ptr<Stream> stream) : stream_(std::move(stream)) {}

  ~Handle() override {
    const std::lock_guard lock(stream_->mutex_);
    stream_->closed_ = true;
    stream_->inbox_.clear();
    stream_->Send();
  }

  size_t Write(Bytes bytes) override {
    std::unique_lock lock(stream_->mutex_);
    bytes = bytes.first(std::min(bytes.size(), stream_->credit_));
    if (stream_->ended_ || bytes.empty()) return 0;
    // The frame is filled outside the lock, so that the poller is not held up by the copy.
    OutgoingFrame frame;
    std::deque<OutgoingFrame>& outbox = stream_->outbox_;
    if (!outbox.empty() && outbox.back().size() < kLargestPayload) {
      frame = std::move(outbox.back());
      outbox.pop_back();
    }
    lock.unlock();
    const size_t size = frame.Append(bytes);
    lock.lock();
    stream_->credit_ -= size;
    outbox.push_back(std::move(frame));
    stream_->Send();
    return size;
  }

  Bytes Peek(size_t most) override {
    if (offset_ == slice_.size()) {
      const std::lock_guard lock(stream_->mutex_);
      if (stream_->inbox_.empty()) return {};
      slice_ = std::move(stream_->inbox_.front());
      stream_->inbox_.pop_front();
      offset_ = 0;
    }
    return std::as_bytes(
        std::span(slice_.begin() + offset_, std::min(most, slice_.size() - offset_)));
  }

  bool Consume(size_t size) override {
    offset_ += size;
    if (offset_ == slice_.size()) {
      slice_ = {};
      offset_ = 0;
    }
    const std::lock_guard lock(stream_->mutex_);
    stream_->unread_ -= size;
    stream_->owed_ += size;
    stream_->Send();
    return true;
  }

  const char* kind() const override { return "grpc"; }

  bool Broken() override {
    const std::lock_guard lock(stream_->mutex_);
    return stream_->ended_;
  }

  std::optional<pollfd> Arm(Interest interest) override {
    const std::lock_guard lock(stream_->mutex_);
    if (stream_->Serves(interest)) return std::nullopt;
    stream_->armed_ = interest;
    may_have_rung_ = true;
    return pollfd{.fd = stream_->bell_.get(), .events = POLLIN};
  }

  void Disarm() override {
    if (!std::exchange(may_have_rung_, false)) return;
    {
      const std::lock_guard lock(stream_->mutex_);
      stream_->armed_.reset();
    }
    eventfd_t rings = 0;
    eventfd_read(stream_->bell_.get(), &rings);
  }

  bool RewardsSpinning() const override { return false; }

 private:
  const std::shared_ptr<Stream> stream_;
  grpc::Slice slice_;  // The one that is being read.
  size_t offset_ = 0;
  bool may_have_rung_ = false;
};

Completion* Stream::Operation::Begin(Stream& stream) {
  stream_ = stream.shared_from_this();
  return this;
}

void Stream::Operation::Done(bool ok) {
  std::unique_lock lock(stream_->mutex_);
  const std::shared_ptr<Stream> stream = std::move(stream_);
  if (!stream->ended_) ((*stream).*then_)(ok);
  stream->Publish(std::move(lock));
}

Stream::Stream(std::unique_ptr<GrpcCall> call, std::function<void(Stream*)> on_end)
    : bell_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)),
      call_(std::move(call)),
      on_end_(std::move(on_end)),
      credit_(kWindow) {}

std::unique_ptr<Link> Stream::Open() {
  std::unique_lock lock(mutex_);
  if (!bell_) End();
  if (!ended_) call_->Start(starting_.Begin(*this));
  Publish(std::move(lock));
  return std::make_unique<Handle>(shared_from_this());
}

void Stream::Cancel() {
  std::unique_lock lock(mutex_);
  End();
  Publish(std::move(lock));
}

bool Stream::Draining() {
  const std::lock_guard lock(mutex_);
  return closed_ && !ended_;
}

void Stream::OnStarted(bool ok) {
  if (!ok) return End();
  call_->Read(&arriving_, reading_.Begin(*this));
  OnWritten(true);
}

void Stream::OnRead(bool ok) {
  std::optional<IncomingFrame> frame = ok ? ParseFrame(arriving_) : std::nullopt;
  arriving_.Clear();
  if (!frame || frame->size > kWindow - unread_ - owed_ ||
      frame->header.credit > kWindow - credit_) {
    return End();
  }
  credit_ += frame->header.credit;
  if (!closed_) {
    unread_ += frame->size;
    std::move(frame->payload.begin(), frame->payload.end(), std::back_inserter(inbox_));
  }
  if (frame->header.last != 0) return End();
  call_->Read(&arriving_, reading_.Begin(*this));
}

// After a failed write the reads go on, until they have brought what the peer sent before.
void Stream::OnWritten(bool ok) {
  may_write_ = ok;
  Send();
}

void Stream::Send() {
  if (!may_write_ || ended_ || sent_last_) return;
  if (outbox_.empty() && owed_ < kCreditWorthSending && !closed_) return;
  OutgoingFrame frame;
  if (!outbox_.empty()) {
    frame = std::move(outbox_.front());
    outbox_.pop_front();
  }
  sent_last_ = closed_ && outbox_.empty();
  may_write_ = false;
  const FrameHeader header{static_cast<uint32_t>(std::exchange(owed_, 0)), sent_last_ ? 1U : 0U};
  call_->Write(std::move(frame).Seal(header), writing_.Begin(*this));
}

void Stream::End() {
  if (std::exchange(ended_, true)) return;
  outbox_.clear();
  call_->Cancel();
}

bool Stream::Serves(Interest interest) const {
  return ended_ || interest.flush || (interest.read && unread_ > 0) ||
         (interest.write && credit_ > 0);
}

void Stream::Publish(std::unique_lock<std::mutex> lock) {
  const bool ring = armed_ && Serves(*armed_);
  if (ring) armed_.reset();
  const std::function<void(Stream*)> on_end = ended_ ? std::exchange(on_end_, nullptr) : nullptr;
  const bool is_idle = !starting_.in_flight() && !reading_.in_flight() && !writing_.in_flight();
  const std::unique_ptr<GrpcCall> spent = ended_ && is_idle ? std::move(call_) : nullptr;
  lock.unlock();
  if (ring) eventfd_write(bell_.get(), 1);
  if (on_end) on_end(this);
}

}  // namespace ringmend
