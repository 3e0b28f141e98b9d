// A unary gRPC call that Ctrl-C ends.
#pragma once

#include <grpcpp/completion_queue.h>

#include <optional>

#include "collectives/base/interrupt.h"
#include "server/rpc/access.h"

namespace ringmend {

// `start` takes the context and the queue, and returns the reader of an Async method. The result is
// nothing after InterruptRequested.
template <typename Start, typename Response>
std::optional<grpc::Status> CallInterruptibly(const Settings& settings, absl::Duration limit,
                                              Start start, Response& response) {
  grpc::ClientContext context;
  Sign(settings, context);
  context.set_deadline(DeadlineIn(limit));
  grpc::CompletionQueue queue;
  grpc::Status status;
  const auto call = start(&context, &queue);
  call->Finish(&response, &status, &status);
  void* tag = nullptr;
  bool ok = false;
  bool interrupted = false;
  while (queue.AsyncNext(&tag, &ok, DeadlineIn(kInterruptInterval)) ==
         grpc::CompletionQueue::TIMEOUT) {
    interrupted = interrupted || InterruptRequested();
    if (interrupted) context.TryCancel();
  }
  return interrupted ? std::nullopt : std::optional(status);
}

}  // namespace ringmend
