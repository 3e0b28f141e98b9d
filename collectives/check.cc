#include "collectives/check.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "collectives/base/errors.h"
#include "collectives/codec.h"
#include "collectives/layout.h"
#include "collectives/types.h"

namespace ringmend {
namespace {

// Names a tensor for an error message: "the input", "output 2", "tensor 0" and so on.
std::string Argument(const Call& call, size_t number) {
  const bool output = number < call.outputs.size();
  const char* noun = output ? "output" : "input";
  if (output && number == call.result_count()) return "the residual";
  if (IsInPlace(call.verb) && call.inputs.empty()) noun = "tensor";
  if ((output ? call.result_count() : call.inputs.size()) == 1) return absl::StrCat("the ", noun);
  return absl::StrCat(noun, " ", output ? number : number - call.outputs.size());
}

// Whether the distance between the first and the last element fits in an address space.
bool StridesFitInMemory(const Tensor& tensor) {
  constexpr double kAddressSpace = 0x1p56;
  double bytes = 0;
  for (size_t axis = 0; axis < tensor.strides.size(); ++axis) {
    if (tensor.shape[axis] <= 1) continue;  // Its stride is never used.
    bytes += std::abs(static_cast<double>(tensor.strides[axis])) *
             static_cast<double>(tensor.shape[axis] - 1) *
             static_cast<double>(SizeOf(tensor.dtype));
  }
  return bytes < kAddressSpace;
}

absl::Status CheckTensor(const Call& call, size_t number) {
  const Tensor& tensor = call.tensor(number);
  absl::Status status = CheckShape(tensor.shape, tensor.dtype);
  if (status.ok() && Reduces(call.verb)) status = CheckDefined(call.op, tensor.dtype);
  if (!status.ok()) return Refuse(call, Argument(call, number), ": ", status.message());
  if (Reduces(call.verb) && IsFloat8(tensor.dtype) && tensor.device.type != DeviceType::kCuda) {
    return Refuse(call, Argument(call, number), ": only GPUs reduce ", NameOf(tensor.dtype));
  }
  if (!tensor.strides.empty() && tensor.strides.size() != tensor.shape.size()) {
    return Refuse(call, Argument(call, number), " has ", tensor.strides.size(), " strides for ",
                  tensor.shape.size(), " dimensions");
  }
  if (!StridesFitInMemory(tensor)) {
    return Refuse(call, Argument(call, number), " has strides that reach beyond any memory");
  }
  const Tensor& first = call.tensor(0);
  if (call.verb != Verb::kSync &&
      (tensor.device.type != first.device.type || tensor.device.index != first.device.index)) {
    return Refuse(call, Argument(call, number), " is not on the device of ", Argument(call, 0));
  }
  if (!IsInPlace(call.verb) && tensor.dtype != first.dtype) {
    return Refuse(call, Argument(call, number), " is ", NameOf(tensor.dtype), ", but ",
                  Argument(call, 0), " is ", NameOf(first.dtype));
  }
  return absl::OkStatus();
}

enum class Form : uint8_t { kNone, kSingle, kParts };

absl::Status CheckForm(const Call& call, const char* noun, const TensorList::Storage& list,
                       Form form, size_t size) {
  if (form != Form::kParts) {
    const size_t wanted = form == Form::kSingle ? 1 : 0;
    if (list.size() == wanted) return absl::OkStatus();
    return Refuse(call, "the ", noun, " must be ", wanted, " tensor, not ", list.size());
  }
  if (list.size() != 1 && list.size() != size) {
    return Refuse(call, "the ", noun, " must be one tensor, or one for each of the ", size,
                  " members, not ", list.size());
  }
  if (list.size() == 1 && CountOf(list[0].shape) % size != 0) {
    return Refuse(call, "the ", noun, ", ", Describe(list[0]), ", does not divide into ", size,
                  " equal parts");
  }
  return absl::OkStatus();
}

struct Forms {
  Form outputs;
  Form inputs;
};

Forms FormsOf(const Call& call, int rank) {
  const Form parts = !HasRoot(call.verb) || call.root == rank ? Form::kParts : Form::kNone;
  if (call.verb == Verb::kAllToAll) return {parts, parts};
  if (call.verb == Verb::kAllGather || call.verb == Verb::kGather) return {parts, Form::kSingle};
  return {Form::kSingle, parts};
}

// The part of the input that this rank sends to itself, and the part of the output that receives
// it.
struct OwnPart {
  Extent output;
  Extent input;
};

OwnPart OwnPartOf(const Call& call, Forms forms, size_t index, size_t size) {
  return {forms.outputs == Form::kParts ? OutputPart(call, index, size) : Whole(call, 0),
          forms.inputs == Form::kParts ? InputPart(call, index, size)
                                       : Whole(call, call.outputs.size())};
}

absl::Status CheckParts(const Call& call, int rank, const Members& members) {
  const Forms forms = FormsOf(call, rank);
  RINGMEND_TRY(CheckForm(call, "output", call.outputs, forms.outputs, members.size()));
  RINGMEND_TRY(CheckForm(call, "input", call.inputs, forms.inputs, members.size()));
  if (forms.outputs == Form::kNone || forms.inputs == Form::kNone) return absl::OkStatus();
  const OwnPart own = OwnPartOf(call, forms, IndexOf(members, rank), members.size());
  if (own.output.size == own.input.size) return absl::OkStatus();
  const size_t element = SizeOf(call.tensor(0).dtype);
  return Refuse(call, "this rank's share has ", own.output.size / element,
                " elements in the output, but ", own.input.size / element,
                " in the input: ", Describe(call));
}

absl::Status CheckAlike(const Call& call, size_t a, size_t b) {
  const Tensor& first = call.tensor(a);
  const Tensor& second = call.tensor(b);
  if (first.dtype == second.dtype && first.shape == second.shape) return absl::OkStatus();
  return Refuse(call, Argument(call, a), " is ", Describe(first), ", but ", Argument(call, b),
                " is ", Describe(second));
}

absl::Status CheckCompression(const Call& call) {
  if (static_cast<int>(call.compression) >= kCompressionCount) {
    return Refuse(call, "unknown compression");
  }
  if (call.compression == Compression::kNone) {
    return call.has_residual ? Refuse(call, "a residual needs compression") : absl::OkStatus();
  }
  if (call.op != ReduceOp::kSum && call.op != ReduceOp::kAvg) {
    return Refuse(call, "compression is for sum and avg, not for ", NameOf(call.op));
  }
  for (size_t number = 0; number < call.result_count(); ++number) {
    const Tensor& tensor = call.outputs[number];
    const DType wide = AccumulatorOf(tensor.dtype);
    if ((wide != DType::kFloat32 && wide != DType::kFloat64) ||
        tensor.device.type != DeviceType::kHost) {
      return Refuse(call, "compression is for real floats in host memory, but ",
                    Argument(call, number), " is ", Describe(tensor));
    }
  }
  if (!call.has_residual) return absl::OkStatus();
  if (call.result_count() == 1) return CheckAlike(call, 1, 0);
  return Refuse(call, "a residual goes with one tensor, not ", call.result_count());
}

absl::Status CheckAllReduce(const Call& call) {
  if ((call.has_separate_outputs || !call.inputs.empty()) &&
      call.inputs.size() != call.result_count()) {
    return Refuse(call, "it needs one output for each of its ", call.inputs.size(), " inputs, not ",
                  call.result_count());
  }
  for (size_t number = 0; number < call.inputs.size(); ++number) {
    RINGMEND_TRY(CheckAlike(call, number, call.outputs.size() + number));
  }
  return CheckCompression(call);
}

// Whether tensors `a` and `b` overlap in the one way that is allowed: the call's single tensor is
// exactly this rank's part of the other one, as in an in-place all-gather.
bool IsOwnPart(const Call& call, int rank, const Members& members, size_t a, size_t b) {
  if (IsInPlace(call.verb) || call.verb == Verb::kAllToAll) return false;
  if (call.outputs.empty() || call.inputs.empty()) return false;
  const OwnPart own = OwnPartOf(call, FormsOf(call, rank), IndexOf(members, rank), members.size());
  if (std::minmax(a, b) != std::minmax(own.output.tensor, own.input.tensor)) return false;
  const Tensor& output = call.tensor(own.output.tensor);
  const Tensor& input = call.tensor(own.input.tensor);
  if (AddressOf(output, own.output.offset) != AddressOf(input, own.input.offset)) return false;
  if (IsDense(output) && IsDense(input)) return true;
  for (size_t at = 0; at < own.input.size; at += SizeOf(input.dtype)) {
    if (AddressOf(output, own.output.offset + at) != AddressOf(input, own.input.offset + at)) {
      return false;
    }
  }
  return true;
}

absl::Status CheckNoOverlap(const Call& call, int rank, const Members& members) {
  struct Placed {
    Footprint footprint;
    size_t number;
  };
  thread_local std::vector<Placed> by_address;  // Reused, so that a call allocates no memory.
  by_address.clear();
  for (size_t number = 0; number < call.tensor_count(); ++number) {
    const Tensor& tensor = call.tensor(number);
    if (CountOf(tensor.shape) > 0) by_address.push_back({FootprintOf(tensor), number});
  }
  std::ranges::sort(by_address, {}, [](const Placed& entry) { return entry.footprint.begin; });
  for (auto a = by_address.begin(); a != by_address.end(); ++a) {
    for (auto b = a + 1; b != by_address.end() && b->footprint.begin < a->footprint.end; ++b) {
      if (!Writes(call, rank, a->number) && !Writes(call, rank, b->number)) continue;
      if (Interleaved(call.tensor(a->number), call.tensor(b->number))) continue;
      if (IsOwnPart(call, rank, members, a->number, b->number)) continue;
      return Refuse(call, Argument(call, std::min(a->number, b->number)), " overlaps ",
                    Argument(call, std::max(a->number, b->number)));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckCall(const Call& call, int rank, const Members& members) {
  if (call.tensor_count() > kMaxTensors) {
    return Refuse(call, call.tensor_count(), " tensors are more than the limit of ", kMaxTensors);
  }
  if (call.timeout && *call.timeout <= absl::ZeroDuration()) {
    return Refuse(call, "the timeout must be positive, not ", absl::FormatDuration(*call.timeout));
  }
  const bool anyone = call.verb == Verb::kRecv && call.root == kAnySource;
  // Under on-failure=continue, a call whose root or peer has been lost fails on all members alike,
  // although only some of them may know of the worker loss.
  const bool may_be_lost = call.issued && call.root >= 0;
  if ((HasRoot(call.verb) || IsTransfer(call.verb)) && !anyone && !may_be_lost &&
      IndexOf(members, call.root) < 0) {
    return Refuse(call, HasRoot(call.verb) ? "the root" : "the peer", ", rank ", call.root,
                  ", is not in this group of ", NameRanks({members.begin(), members.end()}));
  }
  if (IsTransfer(call.verb) && (call.root == rank || (members.size() == 1 && !call.issued))) {
    return Refuse(call, "the peer is this rank itself");
  }
  for (size_t number = 0; number < call.tensor_count(); ++number) {
    RINGMEND_TRY(CheckTensor(call, number));
  }
  if (call.verb == Verb::kAllReduce) return CheckAllReduce(call);
  if (!IsInPlace(call.verb)) return CheckParts(call, rank, members);
  if (!call.inputs.empty() || (call.verb == Verb::kBarrier && !call.outputs.empty())) {
    return Refuse(call, "it was given tensors that it does not take");
  }
  return absl::OkStatus();
}

absl::Status CheckMemory(const Call& call, int rank, const Members& members) {
  for (size_t number = 0; number < call.tensor_count(); ++number) {
    const Tensor& tensor = call.tensor(number);
    if (CountOf(tensor.shape) == 0) continue;
    if (tensor.data == nullptr) return Refuse(call, Argument(call, number), " has a null pointer");
    if (!Writes(call, rank, number)) continue;
    if (tensor.read_only) return Refuse(call, Argument(call, number), " is read-only");
    if (OverlapsItself(tensor)) {
      return Refuse(call, Argument(call, number), " has strides under which its elements overlap");
    }
  }
  return call.tensor_count() > 1 ? CheckNoOverlap(call, rank, members) : absl::OkStatus();
}

}  // namespace ringmend
