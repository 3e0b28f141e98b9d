// Calls to other workers' Peer service.
#pragma once

#include <grpcpp/client_context.h>

#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <type_traits>
#include <utility>

#include "absl/time/time.h"
#include "collectives/base/mutex.h"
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
  using Callback = std::function<void(const grpc::Status&, const Response&)>;

  PeerClient(const Settings& settings, grpc::CompletionQueue* queue, ShutdownGuard& guard)
      : settings_(settings), queue_(queue), guard_(guard) {}

  // Returns at once. `done` runs on the queue's thread, unless the guard has been closed.
  template <typename Request, typename Response>
  void Call(const std::string& address, Method<Request, Response> method, const Request& request,
            absl::Duration limit, std::type_identity_t<Callback<Response>> done,
            IfDown if_down = IfDown::kFail) {
    const MutexLock lock(mutex_);
    if (closed_) return;
    auto* call = new TypedRpc<Response>(*this, address, std::move(done));
    Register(*call, limit);
    call->context.set_wait_for_ready(if_down == IfDown::kWait);
    call->reader = ((*call->stub).*method)(&call->context, request, queue_);
    call->reader->Finish(&call->response, &call->status, static_cast<Completion*>(call));
  }

  // Cancels the calls to `address`. The next one makes a new connection.
  void Disconnect(const std::string& address);
  // Cancels the calls in flight, and makes no more.
  void Close();

 private:
  struct Connection {
    std::shared_ptr<Stub> stub;
    absl::Duration used;
  };

  // Deletes itself when it is done.
  struct PendingRpc : Completion {
    PendingRpc(PeerClient& owner, std::string to) : client(owner), address(std::move(to)) {}
    virtual ~PendingRpc() = default;
    void Done(bool ok) final;
    virtual void RunCallback() = 0;

    PeerClient& client;
    const std::string address;
    std::shared_ptr<Stub> stub;
    grpc::ClientContext context;
    grpc::Status status;
  };

  template <typename Response>
  struct TypedRpc final : PendingRpc {
    TypedRpc(PeerClient& owner, std::string to, Callback<Response> callback)
        : PendingRpc(owner, std::move(to)), done(std::move(callback)) {}
    void RunCallback() override { done(status, response); }

    const Callback<Response> done;
    std::unique_ptr<grpc::ClientAsyncResponseReader<Response>> reader;
    Response response;
  };

  void Register(PendingRpc& rpc, absl::Duration limit) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::shared_ptr<Stub> StubFor(const std::string& address) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Settings& settings_;
  grpc::CompletionQueue* const queue_;
  ShutdownGuard& guard_;

  Mutex mutex_;
  std::map<std::string, Connection> connections_ ABSL_GUARDED_BY(mutex_);
  absl::Duration next_sweep_ ABSL_GUARDED_BY(mutex_);
  std::set<PendingRpc*> rpcs_ ABSL_GUARDED_BY(mutex_);
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace ringmend
