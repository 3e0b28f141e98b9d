// The C interface's verbs, each turned into a Call.
#include <array>
#include <cmath>

#include "client/c/handles.h"
#include "client/dlpack_types.h"
#include "client/group_impl.h"
#include "collectives/check.h"

namespace ringmend::c {
namespace {

static_assert(RINGMEND_ANY_RANK == kAnySource);

// Indexed by ringmendRedOp_t.
constexpr std::array kOps = {ReduceOp::kSum, ReduceOp::kProd, ReduceOp::kMax, ReduceOp::kMin,
                             ReduceOp::kAvg, ReduceOp::kBAnd, ReduceOp::kBOr, ReduceOp::kBXor};

struct Tensors {
  const DLTensor* first = nullptr;
  size_t count = 0;
};

struct Arguments {
  Verb verb;
  Tensors outputs;
  Tensors inputs;
  ringmendRedOp_t op = ringmendSum;
  int root = 0;
  int tag = 0;
};

absl::StatusOr<Tensor> TensorFrom(const DLTensor& given, const ringmendCallOptions_t& options) {
  Tensor tensor;
  RINGMEND_ASSIGN(tensor.dtype, DTypeFrom(given.dtype));
  RINGMEND_ASSIGN(tensor.shape, ShapeFrom(given.shape, given.ndim));
  if (given.strides != nullptr) tensor.strides.assign(given.strides, given.strides + given.ndim);
  if (given.data != nullptr) tensor.data = static_cast<char*>(given.data) + given.byte_offset;
  tensor.read_only = options.read_only != 0;
  tensor.stream = options.stream;
  int32_t device = 0;  // C allows values in the enum that C++ does not.
  std::memcpy(&device, &given.device.device_type, sizeof device);
  if (device == kDLCUDA) {
    tensor.device = {DeviceType::kCuda, given.device.device_id};
  } else if (device != kDLCPU && device != kDLCUDAHost) {
    return absl::InvalidArgumentError(
        absl::StrCat("DLPack's device type ", device, " is neither the host nor CUDA"));
  }
  return tensor;
}

absl::Status Convert(const Call& call, Tensors given, const char* noun,
                     const ringmendCallOptions_t& options, TensorList::Storage& list) {
  if (given.count > kMaxTensors) {
    return Refuse(call, given.count, " tensors are more than the limit of ", kMaxTensors);
  }
  if (given.count > 0 && given.first == nullptr)
    return Refuse(call, "the ", noun, " is a null pointer");
  for (size_t number = 0; number < given.count; ++number) {
    absl::StatusOr<Tensor> tensor = TensorFrom(given.first[number], options);
    if (!tensor.ok()) return Refuse(call, noun, " ", number, ": ", tensor.status().message());
    list.push_back(*std::move(tensor));
  }
  return absl::OkStatus();
}

absl::Status Convert(const Arguments& given, const ringmendCallOptions_t* options, Call& call) {
  call.verb = given.verb;
  call.root = given.root;
  call.tag = given.tag;
  if (given.op < 0 || given.op >= std::ssize(kOps))
    return Refuse(call, "no op has the number ", given.op);
  call.op = kOps[given.op];
  RINGMEND_ASSIGN(const ringmendCallOptions_t chosen, ReadOptions(options));
  if (std::isnan(chosen.timeout)) return Refuse(call, "the timeout is not a number");
  if (chosen.timeout != 0) call.timeout = absl::Seconds(chosen.timeout);
  const char* noun = IsInPlace(call.verb) ? "tensor" : "output";
  RINGMEND_TRY(Convert(call, given.outputs, noun, chosen, call.outputs));
  return Convert(call, given.inputs, "input", chosen, call.inputs);
}

ringmendStatus_t Run(const Arguments& arguments, ringmendGroup_t group,
                     const ringmendCallOptions_t* options, ringmendMembers_t* members) {
  if (members != nullptr) *members = nullptr;
  return Guarded([&] {
    RINGMEND_TRY(Require(group, "group"));
    Call call;
    RINGMEND_TRY(Convert(arguments, options, call));
    return Deliver(Group::Impl::Of(group->group).Run(std::move(call)), members);
  });
}

ringmendStatus_t Start(const Arguments& arguments, ringmendGroup_t group,
                       const ringmendCallOptions_t* options, ringmendWork_t* work) {
  return Guarded([&] {
    RINGMEND_TRY(RequireAndClear(work, "work"));
    RINGMEND_TRY(Require(group, "group"));
    Call call;
    RINGMEND_TRY(Convert(arguments, options, call));
    *work = new ringmendWork{Group::Impl::Of(group->group).Start(std::move(call))};
    return absl::OkStatus();
  });
}

}  // namespace

absl::StatusOr<DType> DTypeFrom(DLDataType type) {
  if (const std::optional<DType> known = FromDLPack(type.code, type.bits, type.lanes))
    return *known;
  return absl::InvalidArgumentError(absl::StrCat("DLPack's type with code ", int{type.code}, ", ",
                                                 int{type.bits}, " bits and ", type.lanes,
                                                 " lanes is not supported"));
}

absl::StatusOr<Shape> ShapeFrom(const int64_t* extents, int ndim) {
  constexpr int kMostDimensions = 64;
  if (ndim < 0 || ndim > kMostDimensions) {
    return absl::InvalidArgumentError(
        absl::StrCat("ndim must be from 0 to ", kMostDimensions, ", not ", ndim));
  }
  if (ndim == 0) return Shape();
  RINGMEND_TRY(Require(extents, "the shape"));
  return Shape(extents, extents + ndim);
}

extern "C" {

ringmendStatus_t ringmendAllReduce(const DLTensor* tensors, size_t count, ringmendRedOp_t op,
                                   ringmendGroup_t group, const ringmendCallOptions_t* options,
                                   ringmendMembers_t* members) {
  return Run({.verb = Verb::kAllReduce, .outputs = {tensors, count}, .op = op}, group, options,
             members);
}

ringmendStatus_t ringmendAllReduceAsync(const DLTensor* tensors, size_t count, ringmendRedOp_t op,
                                        ringmendGroup_t group, const ringmendCallOptions_t* options,
                                        ringmendWork_t* work) {
  return Start({.verb = Verb::kAllReduce, .outputs = {tensors, count}, .op = op}, group, options,
               work);
}

ringmendStatus_t ringmendBroadcast(const DLTensor* tensors, size_t count, int root,
                                   ringmendGroup_t group, const ringmendCallOptions_t* options,
                                   ringmendMembers_t* members) {
  return Run({.verb = Verb::kBroadcast, .outputs = {tensors, count}, .root = root}, group, options,
             members);
}

ringmendStatus_t ringmendBroadcastAsync(const DLTensor* tensors, size_t count, int root,
                                        ringmendGroup_t group, const ringmendCallOptions_t* options,
                                        ringmendWork_t* work) {
  return Start({.verb = Verb::kBroadcast, .outputs = {tensors, count}, .root = root}, group,
               options, work);
}

ringmendStatus_t ringmendReduce(const DLTensor* tensors, size_t count, ringmendRedOp_t op, int root,
                                ringmendGroup_t group, const ringmendCallOptions_t* options,
                                ringmendMembers_t* members) {
  return Run({.verb = Verb::kReduce, .outputs = {tensors, count}, .op = op, .root = root}, group,
             options, members);
}

ringmendStatus_t ringmendReduceAsync(const DLTensor* tensors, size_t count, ringmendRedOp_t op,
                                     int root, ringmendGroup_t group,
                                     const ringmendCallOptions_t* options, ringmendWork_t* work) {
  return Start({.verb = Verb::kReduce, .outputs = {tensors, count}, .op = op, .root = root}, group,
               options, work);
}

ringmendStatus_t ringmendAllGather(const DLTensor* input, const DLTensor* parts, size_t count,
                                   ringmendGroup_t group, const ringmendCallOptions_t* options,
                                   ringmendMembers_t* members) {
  return Run({.verb = Verb::kAllGather, .outputs = {parts, count}, .inputs = {input, 1}}, group,
             options, members);
}

ringmendStatus_t ringmendAllGatherAsync(const DLTensor* input, const DLTensor* parts, size_t count,
                                        ringmendGroup_t group, const ringmendCallOptions_t* options,
                                        ringmendWork_t* work) {
  return Start({.verb = Verb::kAllGather, .outputs = {parts, count}, .inputs = {input, 1}}, group,
               options, work);
}

ringmendStatus_t ringmendReduceScatter(const DLTensor* parts, size_t count, const DLTensor* output,
                                       ringmendRedOp_t op, ringmendGroup_t group,
                                       const ringmendCallOptions_t* options,
                                       ringmendMembers_t* members) {
  return Run(
      {.verb = Verb::kReduceScatter, .outputs = {output, 1}, .inputs = {parts, count}, .op = op},
      group, options, members);
}

ringmendStatus_t ringmendReduceScatterAsync(const DLTensor* parts, size_t count,
                                            const DLTensor* output, ringmendRedOp_t op,
                                            ringmendGroup_t group,
                                            const ringmendCallOptions_t* options,
                                            ringmendWork_t* work) {
  return Start(
      {.verb = Verb::kReduceScatter, .outputs = {output, 1}, .inputs = {parts, count}, .op = op},
      group, options, work);
}

ringmendStatus_t ringmendGather(const DLTensor* input, const DLTensor* parts, size_t count,
                                int root, ringmendGroup_t group,
                                const ringmendCallOptions_t* options, ringmendMembers_t* members) {
  return Run({.verb = Verb::kGather, .outputs = {parts, count}, .inputs = {input, 1}, .root = root},
             group, options, members);
}

ringmendStatus_t ringmendGatherAsync(const DLTensor* input, const DLTensor* parts, size_t count,
                                     int root, ringmendGroup_t group,
                                     const ringmendCallOptions_t* options, ringmendWork_t* work) {
  return Start(
      {.verb = Verb::kGather, .outputs = {parts, count}, .inputs = {input, 1}, .root = root}, group,
      options, work);
}

ringmendStatus_t ringmendScatter(const DLTensor* parts, size_t count, const DLTensor* output,
                                 int root, ringmendGroup_t group,
                                 const ringmendCallOptions_t* options, ringmendMembers_t* members) {
  return Run(
      {.verb = Verb::kScatter, .outputs = {output, 1}, .inputs = {parts, count}, .root = root},
      group, options, members);
}

ringmendStatus_t ringmendScatterAsync(const DLTensor* parts, size_t count, const DLTensor* output,
                                      int root, ringmendGroup_t group,
                                      const ringmendCallOptions_t* options, ringmendWork_t* work) {
  return Start(
      {.verb = Verb::kScatter, .outputs = {output, 1}, .inputs = {parts, count}, .root = root},
      group, options, work);
}

ringmendStatus_t ringmendAllToAll(const DLTensor* inputs, size_t input_count,
                                  const DLTensor* outputs, size_t output_count,
                                  ringmendGroup_t group, const ringmendCallOptions_t* options,
                                  ringmendMembers_t* members) {
  return Run({.verb = Verb::kAllToAll,
              .outputs = {outputs, output_count},
              .inputs = {inputs, input_count}},
             group, options, members);
}

ringmendStatus_t ringmendAllToAllAsync(const DLTensor* inputs, size_t input_count,
                                       const DLTensor* outputs, size_t output_count,
                                       ringmendGroup_t group, const ringmendCallOptions_t* options,
                                       ringmendWork_t* work) {
  return Start({.verb = Verb::kAllToAll,
                .outputs = {outputs, output_count},
                .inputs = {inputs, input_count}},
               group, options, work);
}

ringmendStatus_t ringmendBarrier(ringmendGroup_t group, const ringmendCallOptions_t* options,
                                 ringmendMembers_t* members) {
  return Run({.verb = Verb::kBarrier}, group, options, members);
}

ringmendStatus_t ringmendBarrierAsync(ringmendGroup_t group, const ringmendCallOptions_t* options,
                                      ringmendWork_t* work) {
  return Start({.verb = Verb::kBarrier}, group, options, work);
}

ringmendStatus_t ringmendSend(const DLTensor* tensors, size_t count, int peer, int tag,
                              ringmendGroup_t group, const ringmendCallOptions_t* options,
                              ringmendMembers_t* members) {
  return Run({.verb = Verb::kSend, .outputs = {tensors, count}, .root = peer, .tag = tag}, group,
             options, members);
}

ringmendStatus_t ringmendSendAsync(const DLTensor* tensors, size_t count, int peer, int tag,
                                   ringmendGroup_t group, const ringmendCallOptions_t* options,
                                   ringmendWork_t* work) {
  return Start({.verb = Verb::kSend, .outputs = {tensors, count}, .root = peer, .tag = tag}, group,
               options, work);
}

ringmendStatus_t ringmendRecv(const DLTensor* tensors, size_t count, int peer, int tag,
                              ringmendGroup_t group, const ringmendCallOptions_t* options,
                              ringmendMembers_t* members) {
  return Run({.verb = Verb::kRecv, .outputs = {tensors, count}, .root = peer, .tag = tag}, group,
             options, members);
}

ringmendStatus_t ringmendRecvAsync(const DLTensor* tensors, size_t count, int peer, int tag,
                                   ringmendGroup_t group, const ringmendCallOptions_t* options,
                                   ringmendWork_t* work) {
  return Start({.verb = Verb::kRecv, .outputs = {tensors, count}, .root = peer, .tag = tag}, group,
               options, work);
}

ringmendStatus_t ringmendSync(const DLTensor* tensors, size_t count, ringmendGroup_t group,
                              const ringmendCallOptions_t* options, ringmendMembers_t* members) {
  return Run({.verb = Verb::kSync, .outputs = {tensors, count}}, group, options, members);
}

}  // extern "C"
}  // namespace ringmend::c
