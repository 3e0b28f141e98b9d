#include "collectives/nccl/communicator.h"

namespace ringmend {
namespace {

// How many kernels the host may enqueue ahead of the GPU.
constexpr size_t kMaxPendingKernels = 128;

// Flags in the payload of the signature exchange. If one member sets a flag, it applies to all.
constexpr std::byte kLists{1};
constexpr std::byte kToEnd{2};

// A barrier after a kernel. The tag sets it apart from users' barriers, which have none.
const Call kCompletionBarrier{.tag = 4};

}  // namespace

NcclCommunicator::NcclCommunicator(Setup setup, NcclWatchdog& watchdog, HostCommunicator& host,
                                   Waiter& waiter)
    : setup_(std::move(setup)), watchdog_(watchdog), host_(host), waiter_(waiter) {}

NcclCommunicator::~NcclCommunicator() {
  if (watched_) watchdog_.Release(*watched_);
}

// A send or receive runs to completion on a separate stream. On the caller's stream, two ranks that
// each send and then receive would deadlock.
absl::Status NcclCommunicator::Run(const Call& call, uint64_t sequence, Pager* pager) {
  bool to_end = pager != nullptr || IsTransfer(call.verb);
  RINGMEND_TRY(Execute(call, sequence, to_end));
  // A peer that aborts its kernel can make this rank's kernel end without valid data. Such a peer
  // never joins this barrier, so passing it confirms the result.
  return to_end ? host_.ExchangeSignatures(kCompletionBarrier, sequence) : absl::OkStatus();
}

absl::Status NcclCommunicator::RunToEnd(const Call& call, uint64_t sequence) {
  bool to_end = true;
  return Execute(call, sequence, to_end);
}

absl::Status NcclCommunicator::CheckErrors() {
  waiter_.Restart();
  return watched_ ? watchdog_.CheckErrors(*watched_) : absl::OkStatus();
}

absl::Status NcclCommunicator::Execute(const Call& call, uint64_t sequence, bool& to_end) {
  std::byte needs = (ListsParts(call) ? kLists : std::byte{}) | (to_end ? kToEnd : std::byte{});
  RINGMEND_TRY(host_.ExchangeSignatures(call, sequence, Bytes(&needs, 1)));
  for (size_t index = 0; index < setup_.members.size(); ++index) {
    for (const std::byte theirs : host_.PayloadOf(index)) needs |= theirs;
  }
  const bool any_lists = (needs & kLists) == kLists;
  to_end = (needs & kToEnd) == kToEnd;

  // Connect even if this member has no data to move, since the others may have some.
  absl::Status status = watched_ ? absl::OkStatus() : Connect(call);
  if (status.ok()) {
    status = Launch(call, sequence, PlanFor(call, setup_.members, setup_.index, any_lists), to_end);
  }
  if (status.ok()) return status;
  watchdog_.Abort(status);
  // Until the abort has finished, NCCL may still launch kernels on the caller's tensors.
  absl::Status aborted = watchdog_.AwaitAbort();
  return to_end && !aborted.ok() ? aborted : status;
}

absl::Status NcclCommunicator::Connect(const Call& call) {
  RINGMEND_ASSIGN(const Nccl* nccl, Nccl::Load());
  RINGMEND_ASSIGN(gpu_, Gpu::Open(call.tensor(0).device.index));
  RINGMEND_ASSIGN(stream_, gpu_->NewStream());
  RINGMEND_ASSIGN(input_ready_, gpu_->NewEvent());
  watched_ = watchdog_.Register(*nccl, *gpu_, waiter_, setup_.options);

  const auto id = std::make_shared<std::string>();
  if (setup_.index == 0) {
    RINGMEND_TRY(watchdog_.Perform(*watched_, [id](const Nccl& library, void*&) {
      RINGMEND_ASSIGN(*id, library.NewId());
      return absl::OkStatus();
    }));
  }
  RINGMEND_TRY(setup_.share(*id));
  const auto index = static_cast<int>(setup_.index);
  const auto size = static_cast<int>(setup_.members.size());
  RINGMEND_TRY(watchdog_.Perform(*watched_, [id, index, size](const Nccl& library, void*& comm) {
    return library.Init(*id, index, size, comm);
  }));
  watchdog_.Watch(*watched_, std::nullopt);
  return absl::OkStatus();
}

// Events are recorded here and not on the watchdog's thread, because recording blocks while a
// stream's queue is full.
absl::Status NcclCommunicator::Launch(const Call& call, uint64_t sequence, std::vector<NcclOp> ops,
                                      bool to_end) {
  RINGMEND_TRY(watchdog_.AwaitKernels(*watched_, kMaxPendingKernels));
  void* stream = call.tensor(0).stream;
  if (to_end) {
    RINGMEND_TRY(gpu_->Record(input_ready_, stream));
    stream = stream_.get();
    RINGMEND_TRY(gpu_->StreamWaitEvent(input_ready_, stream));
  }
  NcclWatchdog::Kernel kernel{sequence, call.timeout.value_or(setup_.timeout)};
  RINGMEND_TRY(RecordEvent(stream, kernel.start));
  // Go through the watchdog even if there are no operations. This wait has a timeout, and so
  // detects a watchdog that is stuck in an abort.
  waiter_.Restart();
  RINGMEND_TRY(watchdog_.Perform(*watched_,
                                 [ops = std::move(ops), stream](const Nccl& library, void*& comm) {
                                   return library.Launch(comm, ops, stream);
                                 }));
  RINGMEND_TRY(RecordEvent(stream, kernel.end));
  watchdog_.Watch(*watched_, std::move(kernel));
  return to_end ? watchdog_.AwaitKernels(*watched_, 0) : absl::OkStatus();
}

absl::Status NcclCommunicator::RecordEvent(void* stream, Gpu::Handle& event) {
  event = watchdog_.SpareEvent(*watched_);
  if (!event) {
    RINGMEND_ASSIGN(event, gpu_->NewEvent());
  }
  return gpu_->Record(event, stream);
}

}  // namespace ringmend
