#include "collectives/grpc/hub.h"

#include <grpcpp/channel.h>
#include <grpcpp/generic/generic_stub.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <utility>
#include <vector>

#include "collectives/base/interrupt.h"
#include "collectives/base/waiter.h"
#include "collectives/grpc/stream.h"

namespace ringmend {
namespace {

constexpr const char* kMethod = "/ringmend.v1.Link/Carry";
constexpr const char* kHelloKey = "ringmend-hello-bin";

// gRPC reads into freshly malloc'd blocks. By default glibc returns them to the kernel as soon as
// they are freed, and faulting them in again nearly halves a link's speed. Once glibc has seen a
// large block freed, it retains twice that much (mallopt(3), "dynamic mmap threshold"). Unlike a
// call to mallopt, freeing one block overrides nothing that the application has set.
void WarmAllocator() {
  static std::once_flag once;
  std::call_once(once, [] {
    void* volatile block = std::malloc(size_t{8} << 20);
    std::free(block);
  });
}

class ClientCall final : public GrpcCall {
 public:
  ClientCall(const std::shared_ptr<grpc::Channel>& channel, const LinkHello& hello,
             const GrpcHub::Signer& signer, grpc::CompletionQueue* queue)
      : stub_(channel), queue_(queue) {
    signer(context_);
    context_.AddMetadata(kHelloKey, {reinterpret_cast<const char*>(&hello), sizeof hello});
  }

  void Start(Completion* tag) override {
    call_ = stub_.PrepareCall(&context_, kMethod, queue_);
    call_->StartCall(tag);
  }
  void Read(grpc::ByteBuffer* message, Completion* tag) override { call_->Read(message, tag); }
  void Write(const grpc::ByteBuffer& message, Completion* tag) override {
    call_->Write(message, tag);
  }
  void Cancel() override { context_.TryCancel(); }

 private:
  grpc::GenericStub stub_;
  grpc::CompletionQueue* const queue_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> call_;
};

}  // namespace

// The server's end of the next incoming call. It owns itself until the call arrives, and again
// while the call is being refused.
class GrpcHub::ServerCall final : public GrpcCall, private Completion {
 public:
  explicit ServerCall(GrpcHub& hub) : hub_(hub) {
    grpc::ServerCompletionQueue* queue = hub.poller_.queue();
    hub.service_.RequestCall(&context_, &call_, queue, queue, static_cast<Completion*>(this));
  }

  const grpc::GenericServerContext& context() const { return context_; }
  void Refuse(const grpc::Status& status) {
    refused_ = true;
    call_.Finish(status, static_cast<Completion*>(this));
  }

  void Start(Completion* tag) override { call_.SendInitialMetadata(tag); }
  void Read(grpc::ByteBuffer* message, Completion* tag) override { call_.Read(message, tag); }
  void Write(const grpc::ByteBuffer& message, Completion* tag) override {
    call_.Write(message, tag);
  }
  void Cancel() override { context_.TryCancel(); }

 private:
  void Done(bool ok) override {
    std::unique_ptr<ServerCall> self(this);
    if (ok && !refused_) hub_.Accept(std::move(self));
  }

  GrpcHub& hub_;
  grpc::GenericServerContext context_;
  grpc::GenericServerAsyncReaderWriter call_{&context_};
  bool refused_ = false;
};

GrpcHub::GrpcHub(grpc::ServerBuilder& builder, Authorizer authorizer, Signer signer, LinkSink sink)
    : authorizer_(std::move(authorizer)),
      signer_(std::move(signer)),
      sink_(std::move(sink)),
      poller_(builder.AddCompletionQueue(), "ringmend-links") {
  builder.RegisterAsyncGenericService(&service_);
}

void GrpcHub::Stop() {
  Close(absl::ZeroDuration());
  poller_.Stop();
}

void GrpcHub::Serve() {
  const std::lock_guard lock(mutex_);
  if (!closed_) new ServerCall(*this);
}

std::unique_ptr<Link> GrpcHub::Dial(const std::shared_ptr<grpc::Channel>& channel, int64_t peer,
                                    const LinkHello& hello) {
  return Open(std::make_unique<ClientCall>(channel, hello, signer_, poller_.queue()), peer);
}

void GrpcHub::CancelLinksTo(int64_t peer) {
  CancelIf([peer](const Entry& entry) { return entry.peer == peer; });
}

void GrpcHub::Close(absl::Duration limit) {
  const auto drained = [this] {
    return std::none_of(streams_.begin(), streams_.end(),
                        [](const auto& entry) { return entry.first->Draining(); });
  };
  const absl::Duration deadline = Uptime() + limit;
  while (Uptime() < deadline && !InterruptRequested()) {
    std::unique_lock lock(mutex_);
    if (ended_.wait_for(lock, absl::ToChronoNanoseconds(kInterruptInterval), drained)) break;
  }
  {
    const std::lock_guard lock(mutex_);
    closed_ = true;
  }
  CancelIf([](const Entry&) { return true; });
}

std::unique_ptr<Link> GrpcHub::Open(std::unique_ptr<GrpcCall> call, int64_t peer) {
  WarmAllocator();
  const auto stream = std::make_shared<Stream>(std::move(call), [this](Stream* ended) {
    const std::lock_guard lock(mutex_);
    streams_.erase(ended);
    ended_.notify_all();
  });
  std::unique_lock lock(mutex_);
  const bool closed = closed_;
  streams_.emplace(stream.get(), Entry{stream, peer});
  lock.unlock();
  if (closed) stream->Cancel();
  return stream->Open();
}

void GrpcHub::Accept(std::unique_ptr<ServerCall> call) {
  Serve();
  const grpc::GenericServerContext& context = call->context();
  LinkHello hello;
  const auto found = context.client_metadata().find(kHelloKey);
  if (found != context.client_metadata().end() && found->second.size() == sizeof hello) {
    std::memcpy(&hello, found->second.data(), sizeof hello);
  }
  const grpc::Status authorized =
      context.method() == kMethod ? authorizer_(context, hello)
                                  : grpc::Status(grpc::UNIMPLEMENTED, "there is no such method");
  if (authorized.ok()) {
    sink_(hello, Open(std::move(call), hello.from));
    return;
  }
  const std::lock_guard lock(mutex_);
  if (!closed_) call.release()->Refuse(authorized);
}

void GrpcHub::CancelIf(const std::function<bool(const Entry&)>& predicate) {
  std::vector<std::shared_ptr<Stream>> streams;
  {
    const std::lock_guard lock(mutex_);
    for (const auto& [key, entry] : streams_) {
      if (predicate(entry)) streams.push_back(entry.stream);
    }
  }
  for (const std::shared_ptr<Stream>& stream : streams) stream->Cancel();
}

}  // namespace ringmend
