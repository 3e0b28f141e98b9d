// One entry point for every kind of call, and the handle of a pending one.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>
#include <optional>
#include <string_view>

#include "client/python/arrays.h"
#include "ringmend/ringmend.h"

namespace ringmend::python {

enum class Verb : uint8_t {
  kAllReduce,
  kBroadcast,
  kReduce,
  kAllGather,
  kReduceScatter,
  kGather,
  kScatter,
  kAllToAll,
  kBarrier,
  kSync,
  kSend,
  kRecv,
};

// Python's Work. Unlike a ringmend::Work it never waits when dropped, since that would deadlock a
// send whose handle is ignored: the call and its arrays are set aside until it is done.
class PendingCall {
 public:
  PendingCall(Work work, Arrays arrays);
  PendingCall(PendingCall&&) = default;
  ~PendingCall();

  Outcome Wait();
  bool Done(double patience_seconds) const;
  // Raises the error of a call that is done. Unlike Wait it leaves the group's `members` alone, so
  // it may run at moments that differ between ranks.
  void Check() const;

  // Frees the arrays of dropped calls that are now done.
  static void Sweep();

 private:
  struct Call {
    Arrays arrays;
    Work work;
  };

  static std::vector<std::unique_ptr<Call>>& Dropped();

  std::unique_ptr<Call> call_;
};

// Makes one call, and returns its Outcome or, with `async_op`, a PendingCall. A verb that works in
// place takes `x` alone. `peer` is the root, the destination or the source.
nanobind::object Run(Group& group, Verb verb, nanobind::handle out, nanobind::handle x,
                     std::string_view op, int peer, int tag, std::optional<double> timeout_seconds,
                     bool async_op);

}  // namespace ringmend::python
