// A Link over one gRPC stream.
//
// Each side reads all the time, and may send only a window's worth of bytes that the other's user
// has not consumed. So what was written reaches the peer's memory however late its user is, and a
// worker can exit without waiting for that user. A side that closes says so in its last frame. The
// other then ends the call, which tells the first that everything has arrived.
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
  // Whether it is sending what was written before its link was destroyed.
  bool Draining();

 private:
  class Handle;

  // Keeps the stream alive from Begin until it has completed.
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

  // All of these need the lock.
  void OnStarted(bool ok);
  void OnRead(bool ok);
  void OnWritten(bool ok);
  void Send();
  void End();
  bool Serves(Interest interest) const;
  // Releases the lock, then tells whoever has to know of a change.
  void Publish(std::unique_lock<std::mutex> lock);

  const Fd bell_;
  Operation starting_{&Stream::OnStarted};
  Operation reading_{&Stream::OnRead};
  Operation writing_{&Stream::OnWritten};
  grpc::ByteBuffer arriving_;

  std::mutex mutex_;
  std::unique_ptr<GrpcCall>
      call_;  // Dropped at the end, as a server cannot stop while it has a call.
  std::function<void(Stream*)> on_end_;
  bool may_write_ = false;  // The call has started, and no write is in flight.
  bool closed_ = false;     // The link was destroyed.
  bool ended_ = false;
  std::optional<Interest> armed_;

  std::deque<OutgoingFrame> outbox_;
  size_t credit_;  // What the link's user may still write.
  bool sent_last_ = false;

  std::deque<grpc::Slice> inbox_;
  size_t unread_ = 0;
  size_t owed_ = 0;  // Consumed, and not yet given back as credit.
};

}  // namespace ringmend
