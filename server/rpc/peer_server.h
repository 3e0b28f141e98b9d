// A worker's gRPC server, and the threads on which its calls complete.
#pragma once

#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <chrono>
#include <memory>

#include "absl/status/status.h"
#include "collectives/grpc/hub.h"
#include "collectives/grpc/poller.h"
#include "ringmend/v1/peer.grpc.pb.h"
#include "server/config/settings.h"
#include "server/rpc/peer_client.h"
#include "server/rpc/shutdown_guard.h"
#include "server/rpc/tcp_acceptor.h"

namespace ringmend {

// Thread-safe once Open has succeeded.
class PeerServer {
 public:
  // Answers the calls that have the job's token, on the server's threads. Nothing may block.
  class Handler {
   public:
    virtual grpc::Status Handle(const v1::HelloRequest& request, v1::HelloResponse& response) = 0;
    virtual grpc::Status Handle(const v1::ProbeRequest& request, v1::ProbeResponse& response) = 0;
    virtual grpc::Status Handle(const v1::PostRequest& request, v1::PostResponse& response) = 0;
    virtual grpc::Status Handle(const v1::ProgressRequest& request,
                                v1::ProgressResponse& response) = 0;
    virtual grpc::Status Handle(const v1::AssignRequest& request, v1::AssignResponse& response) = 0;
    // How to refuse a hello that lacks the token.
    virtual grpc::Status Refuse(const v1::HelloRequest& request, const grpc::Status& denial) = 0;
    virtual void Connect(const LinkHello& hello, std::unique_ptr<Link> link) = 0;

   protected:
    ~Handler() = default;
  };

  // A link's hello must have `secret`.
  PeerServer(Settings settings, const Secret& secret, Handler& handler);
  ~PeerServer();

  // Before Open. The service must outlive the server.
  void AddService(grpc::Service* service);
  // Binds and serves. After NOT_FOUND, which is about the host's name, it may be tried again.
  absl::Status Open();
  // Sets what the health service answers.
  void SetServing(bool serving);

  PeerClient& client() { return client_; }
  GrpcHub& hub() { return hub_; }

  // Lets links deliver what was written to them, for `limit` at most. After that, neither the
  // handler nor a callback of the client is called.
  void Close(absl::Duration limit);
  // After Close. gRPC cannot shut down while a write to a frozen peer is stuck, so this waits only
  // briefly, and then leaves the rest to a detached thread. It releases `services` last.
  static void Destroy(std::unique_ptr<PeerServer> server, std::shared_ptr<void> services);

 private:
  template <typename Request, typename Response>
  class Incoming;

  const Settings settings_;
  const Secret secret_;
  Handler& handler_;
  std::chrono::milliseconds grace_{};
  ShutdownGuard guard_;
  v1::Peer::AsyncService service_;
  grpc::ServerBuilder builder_;
  Poller poller_;
  PeerClient client_;
  GrpcHub hub_;
  std::unique_ptr<grpc::Server> grpc_server_;
  std::unique_ptr<TcpAcceptor> acceptor_;
};

}  // namespace ringmend
