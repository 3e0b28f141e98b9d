#include "collectives/host/eager_protocol.h"

#include <algorithm>

#include "collectives/kernels.h"

namespace ringmend {
namespace {

constexpr size_t kMaxMemberBytes = size_t{16} << 10;
constexpr size_t kMaxTotalBytes = size_t{128} << 10;

size_t TotalBytes(const TensorList::Storage& tensors) {
  size_t bytes = 0;
  for (const Tensor& tensor : tensors) bytes += BytesOf(tensor);
  return bytes;
}

}  // namespace

bool IsEager(const Call& call, size_t members) {
  if (IsPairwise(call.verb)) return false;
  const size_t bytes = TotalBytes(call.verb == Verb::kReduceScatter ? call.inputs : call.outputs);
  if (call.verb == Verb::kAllGather) {
    return bytes <= std::min(kMaxMemberBytes * members, kMaxTotalBytes);
  }
  return bytes <= kMaxMemberBytes && (!Reduces(call.verb) || bytes * members <= kMaxTotalBytes);
}

size_t EagerProtocol::PayloadSize(const Call& call, size_t index) const {
  switch (call.verb) {
    case Verb::kAllGather:
      return OutputPart(call, index, members_.size()).size;
    case Verb::kReduceScatter:
      return TotalBytes(call.inputs);
    default:
      return Reduces(call.verb) || index == SourceOf(call, members_, index_)
                 ? TotalBytes(call.outputs)
                 : 0;
  }
}

absl::Status EagerProtocol::Run(const Call& call, uint64_t sequence) {
  RINGMEND_TRY(PackInputs(call));
  RINGMEND_TRY(signatures_.Run(call, sequence));
  for (size_t index = 0; index < members_.size(); ++index) {
    if (signatures_.PayloadOf(index).size() != PayloadSize(call, index)) {
      return LinkFailure(members_[index], "its data does not fit its call");
    }
  }
  return WriteOutputs(call);
}

absl::Status EagerProtocol::PackInputs(const Call& call) {
  opened_.clear();
  for (size_t number = 0; number < call.tensor_count(); ++number) {
    if (!Reads(call, members_[index_], number)) continue;
    const Extent extent = Whole(call, number);
    opened_.emplace_back(staging_.Open(extent, Access::kRead), extent.size);
  }
  RINGMEND_TRY(staging_.Load());
  auto to = signatures_.Prepare(PayloadSize(call, index_)).begin();
  for (const MutableBytes bytes : opened_) to = std::ranges::copy(bytes, to).out;
  return absl::OkStatus();
}

absl::Status EagerProtocol::WriteOutputs(const Call& call) {
  size_t offset = 0;
  if (call.verb == Verb::kReduceScatter) {
    for (size_t i = 0; i < index_; ++i) offset += InputPart(call, i, members_.size()).size;
  }
  // The inputs are no longer needed, so the staging buffer can be filled before the Load that would
  // normally begin this block. The second Load then stores the outputs.
  const bool gathers = call.verb == Verb::kAllGather;
  const size_t count = gathers ? members_.size() : call.outputs.size();
  for (size_t i = 0; i < count && Writes(call, members_[index_], 0); ++i) {
    const Extent extent = gathers ? OutputPart(call, i, members_.size()) : Whole(call, i);
    const MutableBytes out(staging_.Open(extent, Access::kWrite), extent.size);
    if (gathers) {
      std::ranges::copy(signatures_.PayloadOf(i), out.begin());
    } else if (Reduces(call.verb)) {
      Reduce(call, call.outputs[i].dtype, offset, out);
    } else {
      const Bytes payload = signatures_.PayloadOf(SourceOf(call, members_, index_));
      std::ranges::copy(payload.subspan(offset, out.size()), out.begin());
    }
    offset += extent.size;
  }
  RINGMEND_TRY(staging_.Load());
  return staging_.Load();
}

// Reduces in member order, so that every member gets the same bits.
void EagerProtocol::Reduce(const Call& call, DType dtype, size_t offset, MutableBytes out) {
  const size_t size = members_.size();
  const std::byte* partial = signatures_.PayloadOf(0).data() + offset;
  if (size == 1 || out.empty()) {
    std::copy_n(partial, out.size(), out.begin());
    return;
  }
  if (partial_.size() < 2 * out.size()) partial_.resize(2 * out.size());
  for (size_t index = 1; index < size; ++index) {
    const Reduction reduction{dtype, call.op, /*first=*/index == 1, /*last=*/index == size - 1,
                              static_cast<int>(size)};
    Combine(reduction, partial, signatures_.PayloadOf(index).data() + offset,
            reduction.last ? out.data() : partial_.data(), out.size() / SizeOf(dtype));
    partial = partial_.data();
  }
}

}  // namespace ringmend
