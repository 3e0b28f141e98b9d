// A Link over one gRPC stream, with credit-based flow control.
//
// Each side always has a read posted, and may send at most one window of bytes that the other
// side's user has not consumed. So written bytes reach the peer's memory however late its user
// reads them, and a worker can exit without waiting for that user. A side that closes marks its
// last frame. The other side then ends the call, which confirms that everything has arrived.
#pragma once

#include <grpcpp/support/async_stream.h>
#include <grpcpp/support/byte_buffer.h>

#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>

#include "collectives/base/fd.h"
#include "collectives/grpc/frame.h"
#include "collectives/grpc/poller.h"
#include "collectives/link.h"

namespace ringmend {

// Either end of a call whose operations complete on a Poller.
class GrpcCall {
 public:
  virtual ~GrpcCall() = default;
  // Completes when the other operations may begin.
  virtual void Start(Completion* tag) = 0;
  virtual void Read(grpc::ByteBuffer* message, Completion* tag) = 0;
  virtual void Write(const grpc::ByteBuffer& message, Completion* tag) = 0;
  virtual void Cancel() = 0;
};

// Shared by the link and the operations in flight, so that destroying the link waits for nothing.
class Stream : public std::enable_shared_from_this<Stream> {
 public:
  // `on_end` is called once, with no lock held, when nothing more will be sent or received.
  Stream(std::unique_ptr<GrpcCall> call, std::function<void(Stream*)> on_end);

  // Starts the call, and returns its link. Call it once.
  std::unique_ptr<Link> Open();
  // Breaks the link, and begins no operation afterwards. What has been received can still be read.
  void Cancel();
  // Whether the link has been destroyed, and bytes written before that are still being sent.
  bool Draining();

 private:
  class StreamLink;

  // Keeps the stream alive from Begin until the operation has completed.
  class Operation final : public Completion {
   public:
    explicit Operation(void (Stream::*then)(bool ok)) : then_(then) {}
    Completion* Begin(Stream& stream);
    void Done(bool ok) override;
    bool in_flight() const { return stream_ != nullptr; }

   private:
    void (Stream::*const then_)(bool ok);
    std::shared_ptr<Stream> stream_;
  };

  // These require `mutex_` to be held.
  void OnStarted(bool ok);
  void OnRead(bool ok);
  void OnWritten(bool ok);
  void Send();
  void End();
  bool IsReady(Interest interest) const;
  // Releases the lock, wakes a sleeping user, and calls `on_end_` if the stream has ended.
  void UnlockAndNotify(std::unique_lock<std::mutex> lock);

  const Fd wake_fd_;
  Operation starting_{&Stream::OnStarted};
  Operation reading_{&Stream::OnRead};
  Operation writing_{&Stream::OnWritten};
  grpc::ByteBuffer read_buffer_;

  std::mutex mutex_;
  // Reset when the stream ends, because a gRPC server cannot shut down while a call exists.
  std::unique_ptr<GrpcCall> call_;
  std::function<void(Stream*)> on_end_;
  bool may_write_ = false;  // The call has started, and no write is in flight.
  bool closed_ = false;     // The link was destroyed.
  bool ended_ = false;
  std::optional<Interest> armed_;

  std::deque<OutgoingFrame> outbox_;
  size_t credit_;  // How many more bytes the link's user may write.
  bool sent_last_ = false;

  std::deque<grpc::Slice> inbox_;
  size_t unread_ = 0;
  size_t credit_to_return_ = 0;  // Bytes consumed, and not yet returned to the peer as credit.
};

}  // namespace ringmend
