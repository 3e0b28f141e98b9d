// Calls to other workers' Peer service.
#pragma once

#include <grpcpp/client_context.h>

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <type_traits>
#include <utility>

#include "absl/time/time.h"
#include "collectives/grpc/poller.h"
#include "ringmend/v1/peer.grpc.pb.h"
#include "server/config/settings.h"
#include "server/rpc/shutdown_guard.h"

namespace ringmend {

// Thread-safe. It keeps one connection to each address for as long as that is in use.
class PeerClient {
 public:
  // What a call does while there is no connection.
  enum class IfDown : uint8_t { kFail, kWait };
  using Stub = v1::Peer::Stub;
  template <typename Request, typename Response>
  using Method = std::unique_ptr<grpc::ClientAsyncResponseReader<Response>> (Stub::*)(
      grpc::ClientContext*, const Request&, grpc::CompletionQueue*);
  template <typename Response>
  using Then = std::function<void(const grpc::Status&, const Response&)>;

  PeerClient(const Settings& settings, grpc::CompletionQueue* queue, ShutdownGuard& guard)
      : settings_(settings), queue_(queue), guard_(guard) {}

  // Returns at once. `then` runs on the queue's thread, unless the gate has closed.
  template <typename Request, typename Response>
  void Call(const std::string& address, Method<Request, Response> method, const Request& request,
            absl::Duration limit, std::type_identity_t<Then<Response>> then,
            IfDown if_down = IfDown::kFail) {
    const std::lock_guard lock(mutex_);
    if (closed_) return;
    auto* call = new Pending<Response>(*this, address, limit, std::move(then));
    call->context.set_wait_for_ready(if_down == IfDown::kWait);
    call->reader = ((*call->stub).*method)(&call->context, request, queue_);
    call->reader->Finish(&call->response, &call->status, static_cast<Completion*>(call));
  }

  // Cancels the calls to `address`. The next one makes a new connection.
  void HangUp(const std::string& address);
  // Cancels the calls in flight, and makes no more.
  void Close();

 private:
  struct Line {
    std::shared_ptr<Stub> stub;
    absl::Duration used;
  };

  // Owns itself. It is made with the lock held.
  struct Attempt : Completion {
    Attempt(PeerClient& owner, std::string to, absl::Duration limit);
    virtual ~Attempt() = default;
    void Done(bool ok) final;
    virtual void Report() = 0;

    PeerClient& client;
    const std::string address;
    const std::shared_ptr<Stub> stub;
    grpc::ClientContext context;
    grpc::Status status;
  };

  template <typename Response>
  struct Pending final : Attempt {
    Pending(PeerClient& owner, std::string to, absl::Duration limit, Then<Response> callback)
        : Attempt(owner, std::move(to), limit), then(std::move(callback)) {}
    void Report() override { then(status, response); }

    const Then<Response> then;
    std::unique_ptr<grpc::ClientAsyncResponseReader<Response>> reader;
    Response response;
  };

  std::shared_ptr<Stub> StubFor(const std::string& address);

  const Settings& settings_;
  grpc::CompletionQueue* const queue_;
  ShutdownGuard& guard_;

  std::mutex mutex_;
  std::map<std::string, Line> lines_;
  absl::Duration next_sweep_;
  std::set<Attempt*> attempts_;
  bool closed_ = false;
};

}  // namespace ringmend
