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

// Thread-safe. Links may outlive it, and are broken then.
class GrpcHub {
 public:
  // Says whether a caller may open the link that `hello` describes.
  using Guard = std::function<grpc::Status(const grpc::ServerContext&, const LinkHello& hello)>;
  // Adds this worker's credentials to a call.
  using Signer = std::function<void(grpc::ClientContext&)>;

  // It takes the server's calls to unregistered methods. `guard` and `sink` run on its thread.
  GrpcHub(grpc::ServerBuilder& builder, Guard guard, Signer signer, LinkSink sink);
  ~GrpcHub() { Stop(); }

  // Call it once the server has started.
  void Serve();

  // `channel` should have a connection to itself, so that tensors hold up no probe.
  std::unique_ptr<Link> Dial(const std::shared_ptr<grpc::Channel>& channel, int64_t peer,
                             const LinkHello& hello);

  // Breaks the links with `peer`, so that nothing waits for it.
  void Abandon(int64_t peer);
  // Waits, for `limit` at most or until Ctrl-C, until links that were destroyed have delivered
  // their bytes. Then it breaks all links and takes no new one.
  void Close(absl::Duration limit);
  // Ends its thread, once the server has shut down and before it is destroyed. It waits for as long
  // as a write to a frozen peer is stuck.
  void Stop();

 private:
  class Arrival;
  struct Entry {
    std::shared_ptr<Stream> stream;
    int64_t peer = 0;
  };

  std::unique_ptr<Link> Open(std::unique_ptr<GrpcCall> call, int64_t peer);
  void Admit(std::unique_ptr<Arrival> arrival);
  void CancelIf(const std::function<bool(const Entry&)>& chosen);

  const Guard guard_;
  const Signer signer_;
  const LinkSink sink_;
  grpc::AsyncGenericService service_;

  std::mutex mutex_;
  std::condition_variable ended_;
  std::map<Stream*, Entry> streams_;  // Those that have not ended.
  bool closed_ = false;

  Poller poller_;
};

}  // namespace ringmend
