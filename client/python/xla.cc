#include "client/python/xla.h"

#ifdef RINGMEND_HAS_XLA
#include <sys/mman.h>

#include <cstring>
#include <map>
#include <mutex>
#include <utility>

#include "client/group_impl.h"
#include "client/python/blocking.h"
#include "collectives/base/errors.h"
#include "collectives/base/resources.h"
#include "collectives/check.h"
#include "collectives/types.h"
#include "xla/ffi/api/ffi.h"

namespace ringmend::python {
namespace {

namespace ffi = xla::ffi;

// A compiled program names its group by a number, since it may outlive the group. Thread-safe.
class XlaRegistry {
 public:
  // Never destroyed, because XLA's threads may outlive static objects.
  static XlaRegistry& Get() {
    static auto* const registry = new XlaRegistry;
    return *registry;
  }

  int64_t Add(Group& group) {
    const std::lock_guard lock(mutex_);
    std::erase_if(groups_, [](const auto& entry) { return entry.second.expired(); });
    groups_[++last_number_] = Group::Impl::Of(group).weak_from_this();
    return last_number_;
  }

  std::shared_ptr<Group::Impl> Find(int64_t number) {
    const std::lock_guard lock(mutex_);
    const auto found = groups_.find(number);
    return found != groups_.end() ? found->second.lock() : nullptr;
  }

  // XLA keeps only the text of an error, so the latest one is kept here with its code and ranks.
  absl::Status ExchangeFailure(absl::Status failure) {
    const std::lock_guard lock(mutex_);
    return std::exchange(failure_, std::move(failure));
  }

 private:
  std::mutex mutex_;
  std::map<int64_t, std::weak_ptr<Group::Impl>> groups_;
  int64_t last_number_ = 0;
  absl::Status failure_;
};

constexpr std::pair<ffi::DataType, DType> kXlaTypes[] = {
    {ffi::DataType::F32, DType::kFloat32},     {ffi::DataType::BF16, DType::kBFloat16},
    {ffi::DataType::F16, DType::kFloat16},     {ffi::DataType::F64, DType::kFloat64},
    {ffi::DataType::S64, DType::kInt64},       {ffi::DataType::S32, DType::kInt32},
    {ffi::DataType::S16, DType::kInt16},       {ffi::DataType::S8, DType::kInt8},
    {ffi::DataType::U64, DType::kUInt64},      {ffi::DataType::U32, DType::kUInt32},
    {ffi::DataType::U16, DType::kUInt16},      {ffi::DataType::U8, DType::kUInt8},
    {ffi::DataType::PRED, DType::kBool},       {ffi::DataType::C64, DType::kComplex64},
    {ffi::DataType::C128, DType::kComplex128},
};

absl::Status Append(const Call& call, const ffi::AnyBuffer& buffer, TensorList::Storage& list) {
  const auto extents = buffer.dimensions();
  for (const auto& [theirs, ours] : kXlaTypes) {
    if (theirs != buffer.element_type()) continue;
    list.emplace_back(buffer.untyped_data(), ours, Shape(extents.begin(), extents.end()));
    return absl::OkStatus();
  }
  return Refuse(call, "XLA's type ", static_cast<int>(buffer.element_type()), " is not supported");
}

// An output is often new memory, and faulting that in small pages takes longer than the call.
void PreferHugePages(const Tensor& output) {
  constexpr uintptr_t kHugePage = uintptr_t{2} << 20;
  const auto begin = reinterpret_cast<uintptr_t>(output.data);
  const uintptr_t first = (begin + kHugePage - 1) / kHugePage * kHugePage;
  const uintptr_t end = (begin + BytesOf(output)) / kHugePage * kHugePage;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
}

// The last input and the last output are the token that orders the calls. An output of a verb that
// works in place shares the memory of its input, unless the program must keep that.
absl::Status RunXlaCall(int64_t number, Call call, const ffi::RemainingArgs& inputs,
                        const ffi::RemainingRets& outputs) {
  const std::shared_ptr<Group::Impl> group = XlaRegistry::Get().Find(number);
  if (!group) return absl::CancelledError("the group is closed");
  for (size_t i = 0; i + 1 < outputs.size(); ++i) {
    const ffi::AnyBuffer input = inputs.get<ffi::AnyBuffer>(i).value();
    RINGMEND_TRY(Append(call, *outputs.get<ffi::AnyBuffer>(i).value(), call.outputs));
    const Tensor& output = call.outputs.back();
    if (output.data != input.untyped_data()) PreferHugePages(output);
    if (!IsInPlace(call.verb)) {
      RINGMEND_TRY(Append(call, input, call.inputs));
    } else if (output.data != input.untyped_data() && BytesOf(output) > 0) {
      std::memcpy(output.data, input.untyped_data(), BytesOf(output));
    }
  }
  absl::Status status;
  BlockingInForeignCode([&] { status = group->Run(std::move(call)).status(); });
  return status;
}

ffi::Error HandleXlaCall(int64_t group, int64_t verb, std::string_view op, int64_t root,
                         ffi::RemainingArgs inputs, ffi::RemainingRets outputs) {
  const absl::Status status = CatchExhaustion([&]() -> absl::Status {
    Call call{.verb = static_cast<Verb>(verb), .root = static_cast<int>(root)};
    RINGMEND_ASSIGN(call.op, ParseReduceOp({op.data(), op.size()}));
    return RunXlaCall(group, std::move(call), inputs, outputs);
  });
  if (status.ok()) return ffi::Error::Success();
  XlaRegistry::Get().ExchangeFailure(status).IgnoreError();
  return {static_cast<XLA_FFI_Error_Code>(status.code()), std::string(status.message())};
}

XLA_FFI_DEFINE_HANDLER(kXlaHandler, HandleXlaCall,
                       ffi::Ffi::Bind()
                           .Attr<int64_t>("group")
                           .Attr<int64_t>("verb")
                           .Attr<std::string_view>("op")
                           .Attr<int64_t>("root")
                           .RemainingArgs()
                           .RemainingRets());

}  // namespace

void BindXla(nanobind::module_& module) {
  module.def("xla_handler", [] { return nanobind::capsule(reinterpret_cast<void*>(kXlaHandler)); });
  module.def("xla_register", [](Group& group) { return XlaRegistry::Get().Add(group); });
  module.def("xla_raise_failure", [](const nanobind::bytes& text) {
    const absl::Status failure = XlaRegistry::Get().ExchangeFailure(absl::OkStatus());
    const std::string_view message(failure.message().data(), failure.message().size());
    const bool is_quoted =
        std::string_view(text.c_str(), text.size()).find(message) != message.npos;
    if (!failure.ok() && is_quoted) Raise(failure);
  });
}

}  // namespace ringmend::python
#else
void ringmend::python::BindXla(nanobind::module_& /*module*/) {}
#endif
