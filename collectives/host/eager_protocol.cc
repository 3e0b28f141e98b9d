#include "collectives/host/eager_protocol.h"

#include <algorithm>
#include <bit>

#include "collectives/kernels.h"

namespace ringmend {
namespace {

constexpr size_t kMaxMemberBytes = size_t{16} << 10;
constexpr size_t kMaxTotalBytes = size_t{128} << 10;
// In the accumulator type.
constexpr size_t kMaxBytesInRounds = size_t{64} << 10;

size_t TotalBytes(const TensorList::Storage& tensors) {
  size_t bytes = 0;
  for (const Tensor& tensor : tensors) bytes += BytesOf(tensor);
  return bytes;
}

}  // namespace

bool EagerProtocol::ReducesInRounds(const Call& call) const {
  if (call.verb != Verb::kAllReduce || signatures_.fully_connected() || members_.size() == 1 ||
      call.outputs.empty()) {
    return false;
  }
  const DType dtype = call.outputs[0].dtype;
  return std::ranges::count(call.outputs, dtype, &Tensor::dtype) == std::ssize(call.outputs) &&
         TotalBytes(call.outputs) / SizeOf(dtype) * SizeOf(AccumulatorOf(dtype)) <=
             kMaxBytesInRounds;
}

bool EagerProtocol::Takes(const Call& call) const {
  if (IsPairwise(call.verb) || call.compression != Compression::kNone) return false;
  if (ReducesInRounds(call)) return true;
  const size_t members = members_.size();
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
  RINGMEND_TRY(OpenInputs(call));
  if (ReducesInRounds(call)) return RunInRounds(call, sequence);
  const size_t own_size = PayloadSize(call, index_);
  std::byte* to = signatures_.Prepare(own_size).data();
  for (const MutableBytes bytes : opened_) to = CopyBytes(bytes, to);
  RINGMEND_TRY(signatures_.Run(call, sequence));
  for (size_t index = 0; index < members_.size(); ++index) {
    if (signatures_.PayloadOf(index).size() !=
        (Reduces(call.verb) ? own_size : PayloadSize(call, index))) {
      return LinkFailure(members_[index], "its data does not fit its call");
    }
  }
  return WriteOutputs(call);
}

absl::Status EagerProtocol::RunInRounds(const Call& call, uint64_t sequence) {
  const DType dtype = call.outputs[0].dtype;
  const Reduction reduction{
      .dtype = AccumulatorOf(dtype), .op = call.op, .divisor = static_cast<int>(members_.size())};
  const size_t growth = SizeOf(reduction.dtype) / SizeOf(dtype);
  const size_t size = TotalBytes(call.outputs) * growth;
  std::byte* to = signatures_.Prepare(size).data();
  for (const MutableBytes in : opened_) {
    growth > 1 ? Widen(dtype, in.data(), to, in.size() / SizeOf(dtype))
               : static_cast<void>(CopyBytes(in, to));
    to += in.size() * growth;
  }
  RINGMEND_TRY(signatures_.Run(call, sequence, &reduction));
  // Only a member that is handed the result by another can get one of the wrong size.
  if (signatures_.Reduced().size() != size) {
    return LinkFailure(members_[index_ ^ std::bit_floor(members_.size())],
                       "its data does not fit its call");
  }
  const std::byte* from = signatures_.Reduced().data();
  for (size_t number = 0; number < call.outputs.size(); ++number) {
    const Extent extent = Whole(call, number);
    std::byte* out = staging_.Open(extent, Access::kWrite);
    growth > 1 ? Narrow(dtype, from, out, extent.size / SizeOf(dtype))
               : static_cast<void>(std::copy_n(from, extent.size, out));
    from += extent.size * growth;
  }
  return StoreOutputs();
}

absl::Status EagerProtocol::OpenInputs(const Call& call) {
  opened_.clear();
  for (size_t number = 0; number < call.tensor_count(); ++number) {
    if (!Reads(call, members_[index_], number)) continue;
    const Extent extent = Whole(call, number);
    opened_.emplace_back(staging_.Open(extent, Access::kRead), extent.size);
  }
  return staging_.Load();
}

// The inputs were no longer needed, so the staging buffer has been filled before the Load that
// would normally begin this block. The second Load then stores the outputs.
absl::Status EagerProtocol::StoreOutputs() {
  RINGMEND_TRY(staging_.Load());
  return staging_.Load();
}

absl::Status EagerProtocol::WriteOutputs(const Call& call) {
  size_t offset = 0;
  if (call.verb == Verb::kReduceScatter) {
    for (size_t i = 0; i < index_; ++i) offset += InputPart(call, i, members_.size()).size;
  }
  const bool gathers = call.verb == Verb::kAllGather;
  const size_t count = gathers ? members_.size() : call.outputs.size();
  for (size_t i = 0; i < count && Writes(call, members_[index_], 0); ++i) {
    const Extent extent = gathers ? OutputPart(call, i, members_.size()) : Whole(call, i);
    const MutableBytes out(staging_.Open(extent, Access::kWrite), extent.size);
    if (gathers) {
      CopyBytes(signatures_.PayloadOf(i), out.data());
    } else if (Reduces(call.verb)) {
      Reduce(call, call.outputs[i].dtype, offset, out);
    } else {
      const Bytes payload = signatures_.PayloadOf(SourceOf(call, members_, index_));
      CopyBytes(payload.subspan(offset, out.size()), out.data());
    }
    offset += extent.size;
  }
  return StoreOutputs();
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
