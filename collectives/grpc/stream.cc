#include "collectives/grpc/stream.h"

#include <sys/eventfd.h>

#include <algorithm>

namespace ringmend {
namespace {

constexpr size_t kWindow = size_t{4} << 20;
// Less credit than this gets no frame of its own, and goes with the next data frame.
constexpr size_t kMinCreditUpdate = kWindow / 2;

}  // namespace

// The Link that the stream's user holds.
class Stream::StreamLink final : public Link {
 public:
  explicit StreamLink(std::shared_ptr<Stream> stream) : stream_(std::move(stream)) {}

  ~StreamLink() override {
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
    stream_->credit_to_return_ += size;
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
    if (stream_->IsReady(interest)) return std::nullopt;
    stream_->armed_ = interest;
    may_be_signalled_ = true;
    return pollfd{.fd = stream_->wake_fd_.get(), .events = POLLIN};
  }

  void Disarm() override {
    if (!std::exchange(may_be_signalled_, false)) return;
    {
      const std::lock_guard lock(stream_->mutex_);
      stream_->armed_.reset();
    }
    eventfd_t signals = 0;
    eventfd_read(stream_->wake_fd_.get(), &signals);
  }

  bool RewardsSpinning() const override { return false; }

 private:
  const std::shared_ptr<Stream> stream_;
  grpc::Slice slice_;  // The slice that is being read.
  size_t offset_ = 0;
  bool may_be_signalled_ = false;
};

Completion* Stream::Operation::Begin(Stream& stream) {
  stream_ = stream.shared_from_this();
  return this;
}

void Stream::Operation::Done(bool ok) {
  std::unique_lock lock(stream_->mutex_);
  const std::shared_ptr<Stream> stream = std::move(stream_);
  if (!stream->ended_) ((*stream).*then_)(ok);
  stream->UnlockAndNotify(std::move(lock));
}

Stream::Stream(std::unique_ptr<GrpcCall> call, std::function<void(Stream*)> on_end)
    : wake_fd_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)),
      call_(std::move(call)),
      on_end_(std::move(on_end)),
      credit_(kWindow) {}

std::unique_ptr<Link> Stream::Open() {
  std::unique_lock lock(mutex_);
  if (!wake_fd_) End();
  if (!ended_) call_->Start(starting_.Begin(*this));
  UnlockAndNotify(std::move(lock));
  return std::make_unique<StreamLink>(shared_from_this());
}

void Stream::Cancel() {
  std::unique_lock lock(mutex_);
  End();
  UnlockAndNotify(std::move(lock));
}

bool Stream::Draining() {
  const std::lock_guard lock(mutex_);
  return closed_ && !ended_;
}

void Stream::OnStarted(bool ok) {
  if (!ok) return End();
  call_->Read(&read_buffer_, reading_.Begin(*this));
  OnWritten(true);
}

void Stream::OnRead(bool ok) {
  std::optional<IncomingFrame> frame = ok ? ParseFrame(read_buffer_) : std::nullopt;
  read_buffer_.Clear();
  if (!frame || frame->size > kWindow - unread_ - credit_to_return_ ||
      frame->header.credit > kWindow - credit_) {
    return End();
  }
  credit_ += frame->header.credit;
  if (!closed_) {
    unread_ += frame->size;
    std::move(frame->payload.begin(), frame->payload.end(), std::back_inserter(inbox_));
  }
  if (frame->header.last != 0) return End();
  call_->Read(&read_buffer_, reading_.Begin(*this));
}

// After a failed write, reading continues, so that what the peer had already sent is received.
void Stream::OnWritten(bool ok) {
  may_write_ = ok;
  Send();
}

void Stream::Send() {
  if (!may_write_ || ended_ || sent_last_) return;
  if (outbox_.empty() && credit_to_return_ < kMinCreditUpdate && !closed_) return;
  OutgoingFrame frame;
  if (!outbox_.empty()) {
    frame = std::move(outbox_.front());
    outbox_.pop_front();
  }
  sent_last_ = closed_ && outbox_.empty();
  may_write_ = false;
  const FrameHeader header{static_cast<uint32_t>(std::exchange(credit_to_return_, 0)),
                           sent_last_ ? 1U : 0U};
  call_->Write(std::move(frame).Seal(header), writing_.Begin(*this));
}

void Stream::End() {
  if (std::exchange(ended_, true)) return;
  outbox_.clear();
  call_->Cancel();
}

bool Stream::IsReady(Interest interest) const {
  return ended_ || interest.flush || (interest.read && unread_ > 0) ||
         (interest.write && credit_ > 0);
}

void Stream::UnlockAndNotify(std::unique_lock<std::mutex> lock) {
  const bool wake = armed_ && IsReady(*armed_);
  if (wake) armed_.reset();
  const std::function<void(Stream*)> on_end = ended_ ? std::exchange(on_end_, nullptr) : nullptr;
  const bool is_idle = !starting_.in_flight() && !reading_.in_flight() && !writing_.in_flight();
  const std::unique_ptr<GrpcCall> finished_call = ended_ && is_idle ? std::move(call_) : nullptr;
  lock.unlock();
  if (wake) eventfd_write(wake_fd_.get(), 1);
  if (on_end) on_end(this);
}

}  // namespace ringmend
