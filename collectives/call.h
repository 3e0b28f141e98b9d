// One call, as a worker sees it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "ringmend/outcome.h"
#include "ringmend/tensor.h"

namespace ringmend {

enum class Verb : uint8_t {
  // These work in place, on any number of tensors.
  kAllReduce,
  kBroadcast,
  kReduce,
  kSend,
  kRecv,
  kSync,
  kBarrier,
  // These have a part for each member.
  kAllGather,
  kReduceScatter,
  kGather,
  kScatter,
  kAllToAll,
};
inline constexpr int kVerbCount = static_cast<int>(Verb::kAllToAll) + 1;

inline constexpr size_t kMaxTensors = 16384;
inline constexpr int kAnySource = -1;

struct Call {
  Verb verb = Verb::kBarrier;
  ReduceOp op = ReduceOp::kSum;
  int root = 0;  // A rank. For kSend and kRecv, the peer.
  int tag = 0;
  std::optional<absl::Duration> timeout;
  TensorList::Storage outputs;  // Also the tensors of a verb that works in place.
  TensorList::Storage inputs;
  // Under on-failure=continue, the members that its caller knew. Without them, the last call's.
  std::optional<Members> issued;

  // Outputs and inputs are numbered in one series, outputs first.
  size_t tensor_count() const { return outputs.size() + inputs.size(); }
  const Tensor& tensor(size_t number) const {
    return number < outputs.size() ? outputs[number] : inputs[number - outputs.size()];
  }
};

// "all_reduce", ...
absl::string_view NameOf(Verb verb);

constexpr bool IsInPlace(Verb verb) { return verb <= Verb::kBarrier; }
constexpr bool IsTransfer(Verb verb) { return verb == Verb::kSend || verb == Verb::kRecv; }
constexpr bool Reduces(Verb verb) {
  return verb == Verb::kAllReduce || verb == Verb::kReduce || verb == Verb::kReduceScatter;
}
constexpr bool HasRoot(Verb verb) {
  return verb == Verb::kBroadcast || verb == Verb::kReduce || verb == Verb::kGather ||
         verb == Verb::kScatter;
}

// What the call does, on `rank`, to the tensor with that number.
bool Reads(const Call& call, int rank, size_t number);
bool Writes(const Call& call, int rank, size_t number);

// The position of `rank` in `members`, or -1.
int IndexOf(const Members& members, int rank);

// The position of the member whose data a broadcast copies. A transfer is a broadcast between two.
size_t SourceOf(const Call& call, const Members& members, size_t index);

// A range of a tensor's bytes, counted as if it were dense.
struct Extent {
  size_t tensor = 0;  // Its number in the call.
  size_t offset = 0;
  size_t size = 0;

  // At most `most` bytes from `start` on.
  Extent Slice(size_t start, size_t most) const;
};

// The part for the member at `index`, of `size` members. A single tensor is divided equally.
Extent OutputPart(const Call& call, size_t index, size_t size);
Extent InputPart(const Call& call, size_t index, size_t size);
Extent Whole(const Call& call, size_t number);

// "all_reduce(float32[100], op=sum)". A long list is cut short.
std::string Describe(const Call& call);

}  // namespace ringmend
