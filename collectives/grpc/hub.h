// Dials and accepts one worker's `grpc` links.
#pragma once

#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/server_builder.h>

#include <condition_variable>
#include <functional>
#include <map>
#include <memory>
#include <mutex>

#include "absl/time/time.h"
#include "collectives/grpc/poller.h"
#include "collectives/link.h"

namespace ringmend {

class Stream;
class GrpcCall;

// Thread-safe. Links may outlive the hub, but are broken once it is destroyed.
class GrpcHub {
 public:
  // Says whether a caller may open the link that `hello` describes.
  using Authorizer =
      std::function<grpc::Status(const grpc::ServerContext&, const LinkHello& hello)>;
  // Adds this worker's credentials to a call.
  using Signer = std::function<void(grpc::ClientContext&)>;

  // Handles all the server's calls to unregistered methods. `authorizer` and `sink` run on the
  // hub's thread.
  GrpcHub(grpc::ServerBuilder& builder, Authorizer authorizer, Signer signer, LinkSink sink);
  ~GrpcHub() { Stop(); }

  // Call it once the server has started.
  void Serve();

  // `channel` should have its own connection, so that tensor data does not delay health probes.
  std::unique_ptr<Link> Dial(const std::shared_ptr<grpc::Channel>& channel, int64_t peer,
                             const LinkHello& hello);

  // Breaks the links with `peer`, so that nothing waits for it.
  void CancelLinksTo(int64_t peer);
  // Waits until destroyed links have delivered their remaining bytes, for at most `limit` or until
  // Ctrl-C. Then breaks all links and accepts no new ones.
  void Close(absl::Duration limit);
  // Stops the hub's thread. Call it after the server has shut down and before the server is
  // destroyed. It blocks for as long as a write to a frozen peer is stuck.
  void Stop();

 private:
  class ServerCall;
  struct Entry {
    std::shared_ptr<Stream> stream;
    int64_t peer = 0;
  };

  std::unique_ptr<Link> Open(std::unique_ptr<GrpcCall> call, int64_t peer);
  void Accept(std::unique_ptr<ServerCall> call);
  void CancelIf(const std::function<bool(const Entry&)>& predicate);

  const Authorizer authorizer_;
  const Signer signer_;
  const LinkSink sink_;
  grpc::AsyncGenericService service_;

  std::mutex mutex_;
  std::condition_variable ended_;
  std::map<Stream*, Entry> streams_;  // The streams that have not ended.
  bool closed_ = false;

  Poller poller_;
};

}  // namespace ringmend
