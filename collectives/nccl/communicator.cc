#include "collectives/nccl/communicator.h"

#include <utility>

#include "collectives/base/errors.h"

namespace ringmend {
namespace {

// How far the host may run ahead of the GPU.
constexpr size_t kMostFlights = 128;

// What one member needs, all do.
constexpr std::byte kLists{1};
constexpr std::byte kToEnd{2};

// No caller's barrier has a tag.
const Call kAllEnded{.tag = 4};

}  // namespace

NcclCommunicator::NcclCommunicator(Setup setup, NcclWatchdog& watchdog, HostCommunicator& host,
                                   Waiter& waiter)
    : setup_(std::move(setup)), watchdog_(watchdog), host_(host), waiter_(waiter) {}

NcclCommunicator::~NcclCommunicator() {
  if (ward_) watchdog_.Release(*ward_);
}

// On the caller's stream, two ranks that each send and then receive would wait for each other.
absl::Status NcclCommunicator::Run(const Call& call, uint64_t sequence, Pager* pager) {
  bool to_end = pager != nullptr || IsTransfer(call.verb);
  RINGMEND_TRY(Execute(call, sequence, to_end));
  // A peer's aborted kernel can release this one without data. That peer never comes here.
  return to_end ? host_.ExchangeSignatures(kAllEnded, sequence) : absl::OkStatus();
}

absl::Status NcclCommunicator::RunToEnd(const Call& call, uint64_t sequence) {
  bool to_end = true;
  return Execute(call, sequence, to_end);
}

absl::Status NcclCommunicator::CheckErrors() {
  waiter_.Restart();
  return ward_ ? watchdog_.CheckErrors(*ward_) : absl::OkStatus();
}

absl::Status NcclCommunicator::Execute(const Call& call, uint64_t sequence, bool& to_end) {
  std::byte needs = (ListsParts(call) ? kLists : std::byte{}) | (to_end ? kToEnd : std::byte{});
  RINGMEND_TRY(host_.ExchangeSignatures(call, sequence, Bytes(&needs, 1)));
  for (size_t index = 0; index < setup_.members.size(); ++index) {
    for (const std::byte theirs : host_.PayloadOf(index)) needs |= theirs;
  }
  const bool any_lists = (needs & kLists) == kLists;
  to_end = (needs & kToEnd) == kToEnd;

  // Also for a member with nothing to move, since the others may have something.
  absl::Status status = ward_ ? absl::OkStatus() : Connect(call);
  if (status.ok()) {
    status = Launch(call, sequence, PlanFor(call, setup_.members, setup_.index, any_lists), to_end);
  }
  if (status.ok()) return status;
  watchdog_.Abort(status);
  // Until the abort is over, NCCL may still launch on the caller's tensors.
  absl::Status aborted = watchdog_.AwaitAbort();
  return to_end && !aborted.ok() ? aborted : status;
}

absl::Status NcclCommunicator::Connect(const Call& call) {
  const Nccl* nccl = nullptr;
  RINGMEND_TRY(Take(Nccl::Load(), nccl));
  RINGMEND_TRY(Take(Gpu::Open(call.tensor(0).device.index), gpu_));
  RINGMEND_TRY(Take(gpu_->NewStream(), stream_));
  RINGMEND_TRY(Take(gpu_->NewEvent(), handover_));
  ward_ = watchdog_.Enrol(*nccl, *gpu_, waiter_, setup_.options);

  const auto id = std::make_shared<std::string>();
  if (setup_.index == 0) {
    RINGMEND_TRY(watchdog_.Perform(
        *ward_, [id](const Nccl& library, void*&) { return Take(library.NewId(), *id); }));
  }
  RINGMEND_TRY(setup_.share(*id));
  const auto index = static_cast<int>(setup_.index);
  const auto size = static_cast<int>(setup_.members.size());
  RINGMEND_TRY(watchdog_.Perform(*ward_, [id, index, size](const Nccl& library, void*& comm) {
    return library.Init(*id, index, size, comm);
  }));
  watchdog_.Watch(*ward_, std::nullopt);
  return absl::OkStatus();
}

// Events are recorded here and not by the keeper, since that blocks while a stream's queue is full.
absl::Status NcclCommunicator::Launch(const Call& call, uint64_t sequence, std::vector<NcclOp> ops,
                                      bool to_end) {
  RINGMEND_TRY(watchdog_.AwaitFlights(*ward_, kMostFlights));
  void* stream = call.tensor(0).stream;
  if (to_end) {
    RINGMEND_TRY(gpu_->Record(handover_, stream));
    stream = stream_.get();
    RINGMEND_TRY(gpu_->Follow(handover_, stream));
  }
  NcclWatchdog::Flight flight{sequence, call.timeout.value_or(setup_.timeout)};
  RINGMEND_TRY(Mark(stream, flight.start));
  // Even with no operations: this wait is timed, and shows that the keeper is not stuck in an
  // abort.
  waiter_.Restart();
  RINGMEND_TRY(
      watchdog_.Perform(*ward_, [ops = std::move(ops), stream](const Nccl& library, void*& comm) {
        return library.Launch(comm, ops, stream);
      }));
  RINGMEND_TRY(Mark(stream, flight.end));
  watchdog_.Watch(*ward_, std::move(flight));
  return to_end ? watchdog_.AwaitFlights(*ward_, 0) : absl::OkStatus();
}

absl::Status NcclCommunicator::Mark(void* stream, Gpu::Handle& event) {
  event = watchdog_.SpareEvent(*ward_);
  if (!event) RINGMEND_TRY(Take(gpu_->NewEvent(), event));
  return gpu_->Record(event, stream);
}

}  // namespace ringmend
