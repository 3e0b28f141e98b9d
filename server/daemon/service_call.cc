#include "server/daemon/service_call.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "collectives/base/errors.h"
#include "collectives/check.h"
#include "collectives/types.h"

namespace ringmend {
namespace {

constexpr size_t kLongestName = 40;

absl::StatusOr<Verb> ParseVerb(absl::string_view name) {
  std::string known;
  for (int number = 0; number < kVerbCount; ++number) {
    const auto verb = static_cast<Verb>(number);
    if (NameOf(verb) == name) return verb;
    absl::StrAppend(&known, number > 0 ? ", " : "", NameOf(verb));
  }
  return absl::InvalidArgumentError(absl::StrCat(
      "verb: \"", absl::CHexEscape(name.substr(0, kLongestName)), "\" is not one of ", known));
}

absl::Status ParseTensors(const google::protobuf::RepeatedPtrField<v1::TensorSpec>& specs,
                          TensorList::Storage& tensors) {
  if (std::cmp_greater(specs.size(), kMaxTensors)) {
    return absl::InvalidArgumentError(absl::StrCat("a call has at most ", kMaxTensors, " tensors"));
  }
  for (const v1::TensorSpec& spec : specs) {
    RINGMEND_ASSIGN(const DType dtype, ParseDType(spec.dtype()));
    Tensor& tensor = tensors.emplace_back();
    tensor.dtype = dtype;
    tensor.shape.assign(spec.shape().begin(), spec.shape().end());
  }
  return absl::OkStatus();
}

// Removes up to `most` bytes from the front of `ranges`, and returns them.
MutableBytes Take(std::deque<MutableBytes>& ranges, size_t most) {
  MutableBytes& front = ranges.front();
  const MutableBytes taken = front.first(std::min(most, front.size()));
  front = front.subspan(taken.size());
  if (front.empty()) ranges.pop_front();
  return taken;
}

}  // namespace

absl::StatusOr<ServiceCall> ServiceCall::Parse(const v1::CallSpec& spec, int rank,
                                               const Members& members) {
  RINGMEND_ASSIGN(const Verb verb, ParseVerb(spec.verb()));
  RINGMEND_ASSIGN(const ReduceOp op, ParseReduceOp(spec.op().empty() ? "sum" : spec.op()));
  // The members may change before it runs, and it was laid out for these.
  Call call{.verb = verb, .tag = spec.tag(), .issued = members};
  if (Reduces(verb)) call.op = op;
  if (HasRoot(verb) || IsTransfer(verb)) call.root = spec.root();

  const double timeout = spec.timeout_seconds();
  if (!std::isfinite(timeout) || timeout < 0) {
    return absl::InvalidArgumentError("timeout_seconds must be finite, and not negative");
  }
  if (timeout > 0) call.timeout = absl::Seconds(timeout);

  const bool in_place = IsInPlace(verb);
  if (in_place ? spec.inputs_size() + spec.outputs_size() > 0 : spec.tensors_size() > 0) {
    return absl::InvalidArgumentError(
        absl::StrCat(spec.verb(), in_place ? " takes `tensors`, and no `inputs` or `outputs`"
                                           : " takes `inputs` and `outputs`, and no `tensors`"));
  }
  RINGMEND_TRY(ParseTensors(in_place ? spec.tensors() : spec.outputs(), call.outputs));
  RINGMEND_TRY(ParseTensors(spec.inputs(), call.inputs));
  RINGMEND_TRY(CheckCall(call, rank, members));
  return ServiceCall(std::move(call), rank);
}

size_t ServiceCall::bytes() const {
  size_t total = 0;
  for (size_t number = 0; number < call_.tensor_count(); ++number) {
    total += BytesOf(call_.tensor(number));
  }
  return total;
}

absl::Status ServiceCall::Allocate() {
  size_t number = 0;
  for (TensorList::Storage* tensors : {&call_.outputs, &call_.inputs}) {
    for (Tensor& tensor : *tensors) {
      const size_t size = BytesOf(tensor);
      tensor.data = memory_.emplace_back(std::calloc(size + 1, 1), std::free).get();
      if (tensor.data == nullptr) {
        return absl::ResourceExhaustedError("the daemon has no memory for " + Describe(tensor));
      }
      const MutableBytes range(static_cast<std::byte*>(tensor.data), size);
      if (size > 0 && Reads(call_, rank_, number)) {
        unfed_.push_back(range);
        wanted_ += size;
      }
      if (size > 0 && Writes(call_, rank_, number)) undrained_.push_back(range);
      ++number;
    }
  }
  return absl::OkStatus();
}

absl::Status ServiceCall::Feed(absl::string_view data) {
  if (data.size() > wanted_ - fed_) return WrongSize("more");
  fed_ += data.size();
  while (!data.empty()) {
    const MutableBytes range = Take(unfed_, data.size());
    std::memcpy(range.data(), data.data(), range.size());
    data.remove_prefix(range.size());
  }
  return absl::OkStatus();
}

absl::Status ServiceCall::CheckFed() const {
  return fed_ == wanted_ ? absl::OkStatus() : WrongSize(absl::StrCat(fed_));
}

std::string ServiceCall::Drain(size_t most) {
  std::string data;
  while (data.size() < most && !undrained_.empty()) {
    const MutableBytes range = Take(undrained_, most - data.size());
    data.append(reinterpret_cast<const char*>(range.data()), range.size());
  }
  return data;
}

absl::Status ServiceCall::WrongSize(absl::string_view got) const {
  return absl::InvalidArgumentError(absl::StrCat("data: ", Describe(call_), " reads ", wanted_,
                                                 " bytes on rank ", rank_, ", but got ", got));
}

}  // namespace ringmend
