#include "collectives/grpc/poller.h"

#include <pthread.h>

#include <utility>

namespace ringmend {

Poller::Poller(std::unique_ptr<grpc::ServerCompletionQueue> queue, const char* name)
    : queue_(std::move(queue)), thread_([this, name] {
        pthread_setname_np(pthread_self(), name);
        void* tag = nullptr;
        bool ok = false;
        while (queue_->Next(&tag, &ok)) static_cast<Completion*>(tag)->Done(ok);
      }) {}

void Poller::Stop() {
  if (!thread_.joinable()) return;
  queue_->Shutdown();
  thread_.join();
}

}  // namespace ringmend
