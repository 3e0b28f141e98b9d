// A gRPC completion queue, and the thread that drains it.
#pragma once

#include <grpcpp/completion_queue.h>

#include <memory>
#include <thread>

namespace ringmend {

// The tag of every operation on a Poller's queue.
class Completion {
 public:
  // Runs on the poller's thread, and must not block.
  virtual void Done(bool ok) = 0;

 protected:
  ~Completion() = default;
};

class Poller {
 public:
  // `name` becomes the thread's name.
  Poller(std::unique_ptr<grpc::ServerCompletionQueue> queue, const char* name)
      : queue_(std::move(queue)), thread_([this, name] {
          pthread_setname_np(pthread_self(), name);
          void* tag = nullptr;
          for (bool ok = false; queue_->Next(&tag, &ok);) static_cast<Completion*>(tag)->Done(ok);
        }) {}
  ~Poller() { Stop(); }

  grpc::ServerCompletionQueue* queue() const { return queue_.get(); }

  // Waits for the operations in flight. The caller must not start any more.
  void Stop() {
    if (!thread_.joinable()) return;
    queue_->Shutdown();
    thread_.join();
  }

 private:
  const std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  std::thread thread_;
};

}  // namespace ringmend
