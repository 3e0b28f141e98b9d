#include "client/python/calls.h"

#include <algorithm>
#include <iterator>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "client/python/blocking.h"
#include "collectives/types.h"

namespace ringmend::python {
namespace {

namespace nb = nanobind;

struct Request {
  Verb verb;
  TensorList out;
  TensorList x;
  ReduceOp op;
  int peer;
  int tag;
  CallOptions options;
};

// Calls the blocking or the asynchronous method of a verb. They take the same arguments.
template <bool kAsync>
auto Issue(Group& group, Request& request) {
  const auto call = [&](auto blocking, auto async, auto&... arguments) {
    if constexpr (kAsync) {
      return (group.*async)(std::move(arguments)..., request.options);
    } else {
      return (group.*blocking)(std::move(arguments)..., request.options);
    }
  };
  auto& [verb, out, x, op, peer, tag, options] = request;
  switch (verb) {
    case Verb::kAllReduce:
      return call(&Group::AllReduce, &Group::AllReduceAsync, x, op);
    case Verb::kBroadcast:
      return call(&Group::Broadcast, &Group::BroadcastAsync, x, peer);
    case Verb::kReduce:
      return call(&Group::Reduce, &Group::ReduceAsync, x, peer, op);
    case Verb::kAllGather:
      return call(&Group::AllGather, &Group::AllGatherAsync, out, x);
    case Verb::kReduceScatter:
      return call(&Group::ReduceScatter, &Group::ReduceScatterAsync, out, x, op);
    case Verb::kGather:
      return call(&Group::Gather, &Group::GatherAsync, out, x, peer);
    case Verb::kScatter:
      return call(&Group::Scatter, &Group::ScatterAsync, out, x, peer);
    case Verb::kAllToAll:
      return call(&Group::AllToAll, &Group::AllToAllAsync, out, x);
    case Verb::kSend:
      return call(&Group::Send, &Group::SendAsync, x, peer, tag);
    case Verb::kRecv:
      return call(&Group::Recv, &Group::RecvAsync, x, peer, tag);
    case Verb::kSync:
      if constexpr (!kAsync) return group.Sync(std::move(x), options);
      break;
    case Verb::kBarrier:
      break;
  }
  return call(&Group::Barrier, &Group::BarrierAsync);
}

CallOptions OptionsWith(std::optional<double> timeout_seconds) {
  if (!timeout_seconds) return {};
  if (!(*timeout_seconds > 0)) {
    Raise(absl::InvalidArgumentError(
        absl::StrCat("timeout must be a positive number of seconds, not ", *timeout_seconds)));
  }
  return {.timeout = absl::Seconds(*timeout_seconds)};
}

// OK while the call is pending.
absl::Status StatusSoFar(const Work& work) {
  absl::Status status;
  if (work.Done()) work.OnDone([&](const auto& outcome) { status = outcome.status(); });
  return status;
}

}  // namespace

PendingCall::PendingCall(Work work, Arrays arrays)
    : call_(std::make_unique<Call>(Call{std::move(arrays), std::move(work)})) {}

PendingCall::~PendingCall() {
  if (call_ != nullptr && !call_->work.Done()) Dropped().push_back(std::move(call_));
}

Outcome PendingCall::Wait() {
  Outcome outcome = Await([this] { return call_->work.Wait(); });
  const Arrays released = std::exchange(call_->arrays, {});
  return outcome;
}

bool PendingCall::Done(double patience_seconds) const {
  bool done = call_->work.Done();
  if (!done && patience_seconds > 0) {
    Blocking([&] { done = call_->work.Done(absl::Seconds(patience_seconds)); });
  }
  return done;
}

void PendingCall::Check() const {
  if (const absl::Status status = StatusSoFar(call_->work); !status.ok()) Raise(status);
}

// The GIL guards it. It is never destroyed, because the interpreter is gone by then.
std::vector<std::unique_ptr<PendingCall::Call>>& PendingCall::Dropped() {
  static auto& dropped = *new std::vector<std::unique_ptr<Call>>;
  return dropped;
}

void PendingCall::Sweep() {
  auto& dropped = Dropped();
  if (dropped.empty()) return;
  const auto done = std::partition(dropped.begin(), dropped.end(),
                                   [](const auto& call) { return !call->work.Done(); });
  // Freeing an array can run any Python code, so it comes after the list is in order again.
  const std::vector<std::unique_ptr<Call>> freed(std::make_move_iterator(done),
                                                 std::make_move_iterator(dropped.end()));
  dropped.erase(done, dropped.end());
}

nb::object Run(Group& group, Verb verb, nb::handle out, nb::handle x, std::string_view op, int peer,
               int tag, std::optional<double> timeout_seconds, bool async_op) {
  PendingCall::Sweep();
  const bool no_x = x.is_none() && (verb == Verb::kBarrier || verb == Verb::kScatter);
  Arrays arrays;
  Request request{.verb = verb,
                  .out = out.is_none() ? TensorList() : arrays.Borrow(out, "out"),
                  .x = no_x ? TensorList() : arrays.Borrow(x, "x"),
                  .op = ValueOrRaise(ParseReduceOp({op.data(), op.size()})),
                  .peer = peer,
                  .tag = tag,
                  .options = OptionsWith(timeout_seconds)};
  if (!async_op || verb == Verb::kSync)
    return nb::cast(Await([&] { return Issue<false>(group, request); }));

  // Starting a call waits for no one. Keeping the GIL saves queueing for it behind other threads.
  Work work = Issue<true>(group, request);
  // A bad argument is raised here, where the traceback shows it.
  if (const absl::Status status = StatusSoFar(work); absl::IsInvalidArgument(status)) Raise(status);
  return nb::cast(PendingCall(std::move(work), std::move(arrays)));
}

}  // namespace ringmend::python
