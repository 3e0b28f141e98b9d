#include "collectives/signature.h"

#include "collectives/types.h"

namespace ringmend {
namespace {

uint64_t MixShape(uint64_t hash, const Tensor& tensor) {
  for (const int64_t extent : tensor.shape) hash = Mix(hash, static_cast<uint64_t>(extent));
  return Mix(hash, tensor.shape.size());
}

uint64_t KindOf(const Tensor& tensor) {
  return static_cast<uint64_t>(tensor.dtype) << 8 | static_cast<uint64_t>(tensor.device.type);
}

// A single tensor of parts says nothing about their shape, so it is that of the `single` tensor.
const Tensor& ShapeOfPart(const TensorList::Storage& parts, const TensorList::Storage& single,
                          size_t index) {
  return parts.size() == 1 ? single[0] : parts[index];
}

uint64_t DigestOf(const Call& call, uint64_t sequence, size_t size) {
  const Verb verb = call.verb == Verb::kRecv ? Verb::kSend : call.verb;
  const uint64_t op = Reduces(verb) ? static_cast<uint64_t>(call.op) : 0;
  const auto root = static_cast<uint32_t>(HasRoot(verb) ? call.root : call.tag);
  uint64_t hash = Mix(sequence << 16 | static_cast<uint64_t>(verb) << 8 | op, uint64_t{root} << 32);
  if (IsInPlace(verb)) {
    for (const Tensor& tensor : call.outputs) hash = MixShape(Mix(hash, KindOf(tensor)), tensor);
    return hash;
  }
  hash = Mix(hash, KindOf(call.tensor(0)));
  if (IsPairwise(verb)) return hash;
  const bool gathers = verb == Verb::kAllGather;
  for (size_t index = 0; index < size; ++index) {
    hash = MixShape(hash, gathers ? ShapeOfPart(call.outputs, call.inputs, index)
                                  : ShapeOfPart(call.inputs, call.outputs, index));
  }
  return hash;
}

}  // namespace

Shares SharesWith(const Call& call, const Members& members, size_t index, size_t other) {
  const bool all = call.verb == Verb::kAllToAll;
  const bool gathers = call.verb == Verb::kGather;
  Shares shares;
  if (all || members[index] == call.root) {
    if (!gathers) shares.gives = InputPart(call, other, members.size());
    if (all || gathers) shares.takes = OutputPart(call, other, members.size());
  }
  if (!all && members[other] == call.root) {
    (gathers ? shares.gives : shares.takes) = Whole(call, gathers ? call.outputs.size() : 0);
  }
  return shares;
}

Dealings DealingsWith(const Call& call, const Members& members, size_t index, size_t other) {
  if (!IsPairwise(call.verb) || index == other) return {};
  Dealings dealings{Mix(index, other << 32), Mix(other, index << 32)};
  if (call.verb == Verb::kAllToAll) {
    const Shares shares = SharesWith(call, members, index, other);
    return {Mix(dealings.gives, shares.gives.size), Mix(dealings.takes, shares.takes.size)};
  }
  const bool gathers = call.verb == Verb::kGather;
  const TensorList::Storage& parts = gathers ? call.outputs : call.inputs;
  const TensorList::Storage& single = gathers ? call.inputs : call.outputs;
  if (members[index] == call.root) {
    uint64_t& hash = gathers ? dealings.takes : dealings.gives;
    hash = MixShape(hash, ShapeOfPart(parts, single, other));
  } else if (members[other] == call.root) {
    uint64_t& hash = gathers ? dealings.gives : dealings.takes;
    hash = MixShape(hash, single[0]);
  }
  return dealings;
}

Signature Sign(const Call& call, uint64_t sequence, const Members& members, size_t index) {
  Signature signature{.digest = DigestOf(call, sequence, members.size())};
  if (!IsPairwise(call.verb)) return signature;
  if (call.verb == Verb::kAllToAll && call.inputs.size() == 1) {
    signature.form = MixShape(0, call.inputs[0]) | 1;
  }
  for (size_t other = 0; other < members.size(); ++other) {
    const Dealings dealings = DealingsWith(call, members, index, other);
    signature.balance += dealings.gives - dealings.takes;
  }
  return signature;
}

}  // namespace ringmend
