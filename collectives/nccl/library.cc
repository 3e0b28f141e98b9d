#include "collectives/nccl/library.h"

#include <nccl.h>

#include <cstring>

#include "absl/strings/str_cat.h"
#include "collectives/base/errors.h"
#include "collectives/nccl/symbols.h"

// clang-format off
#define RINGMEND_NCCL_FUNCTIONS(X)                                                      \
  X(ncclGetVersion) X(ncclGetErrorString) X(ncclGetLastError) X(ncclGetUniqueId)        \
  X(ncclCommInitRankConfig) X(ncclCommGetAsyncError) X(ncclCommAbort) X(ncclGroupStart) \
  X(ncclGroupEnd) X(ncclAllReduce) X(ncclBroadcast) X(ncclReduce) X(ncclAllGather)      \
  X(ncclReduceScatter) X(ncclSend) X(ncclRecv)
// clang-format on

namespace ringmend {
namespace {

// One thread drives several non-blocking communicators here. Older releases do not support that,
// because they keep the call in progress in thread-local state.
constexpr int kOldestVersion = NCCL_VERSION(2, 27, 0);

struct Id {
  int version = 0;
  ncclUniqueId unique{};
};

std::string NameVersion(int version) {
  return absl::StrCat(version / 10000, ".", version / 100 % 100, ".", version % 100);
}

ncclDataType_t Translate(DType dtype) {
  switch (dtype) {
    case DType::kInt8:
      return ncclInt8;
    case DType::kInt32:
      return ncclInt32;
    case DType::kUInt32:
      return ncclUint32;
    case DType::kInt64:
      return ncclInt64;
    case DType::kUInt64:
      return ncclUint64;
    case DType::kFloat16:
      return ncclFloat16;
    case DType::kBFloat16:
      return ncclBfloat16;
    case DType::kFloat32:
      return ncclFloat32;
    case DType::kFloat64:
      return ncclFloat64;
    default:
      return ncclUint8;
  }
}

ncclRedOp_t Translate(ReduceOp op) {
  switch (op) {
    case ReduceOp::kProd:
      return ncclProd;
    case ReduceOp::kMin:
      return ncclMin;
    case ReduceOp::kMax:
      return ncclMax;
    case ReduceOp::kAvg:
      return ncclAvg;
    default:
      return ncclSum;
  }
}

class LoadedNccl final : public Nccl {
 public:
  LoadedNccl() {
    Symbols symbols("NCCL", "libnccl.so.2");
    RINGMEND_NCCL_FUNCTIONS(RINGMEND_FIND_SYMBOL)
    status = symbols.status();
    if (!status.ok()) return;
    if (ncclGetVersion(&version) == ncclSuccess && version >= kOldestVersion) return;
    status = absl::InvalidArgumentError(absl::StrCat("GPU tensors need NCCL ",
                                                     NameVersion(kOldestVersion), " or newer, not ",
                                                     NameVersion(version)));
  }

  absl::StatusOr<std::string> NewId() const override {
    Id id{version};
    RINGMEND_TRY(Check(ncclGetUniqueId(&id.unique)));
    return std::string(reinterpret_cast<const char*>(&id), sizeof id);
  }

  absl::Status Init(const std::string& id, int index, int size, void*& comm) const override {
    Id parsed;
    if (id.size() != sizeof parsed) return absl::InternalError("a malformed NCCL id arrived");
    std::memcpy(&parsed, id.data(), sizeof parsed);
    if (parsed.version != version) {
      return absl::InternalError(
          absl::StrCat("ranks have different versions of NCCL: ", NameVersion(parsed.version),
                       " and ", NameVersion(version)));
    }
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    ncclComm_t made = nullptr;
    const ncclResult_t result = ncclCommInitRankConfig(&made, size, parsed.unique, index, &config);
    comm = made;
    return Check(result);
  }

  absl::Status Launch(void* comm, std::span<const NcclOp> ops, void* stream) const override {
    RINGMEND_TRY(Check(ncclGroupStart()));
    absl::Status first;
    for (const NcclOp& op : ops) {
      first = Check(Add(op, static_cast<ncclComm_t>(comm), static_cast<cudaStream_t>(stream)));
      if (!first.ok()) break;
    }
    first.Update(Check(ncclGroupEnd()));
    return first;
  }

  absl::StatusOr<bool> Poll(void* comm) const override {
    ncclResult_t state = ncclSuccess;
    RINGMEND_TRY(Check(ncclCommGetAsyncError(static_cast<ncclComm_t>(comm), &state)));
    RINGMEND_TRY(Check(state));
    return state == ncclSuccess;
  }

  void Abort(std::span<void* const> comms) const override {
    ncclGroupStart();
    for (void* comm : comms) ncclCommAbort(static_cast<ncclComm_t>(comm));
    ncclGroupEnd();
  }

  RINGMEND_NCCL_FUNCTIONS(RINGMEND_DECLARE_SYMBOL)
  absl::Status status;
  int version = 0;

 private:
  absl::Status Check(ncclResult_t result) const {
    if (result == ncclSuccess || result == ncclInProgress) return absl::OkStatus();
    const absl::string_view last = absl::NullSafeStringView(ncclGetLastError(nullptr));
    const std::string text =
        absl::StrCat("NCCL failed: ", ncclGetErrorString(result), last.empty() ? "" : ": ", last);
    if (result == ncclRemoteError) return absl::UnavailableError(text);
    return result == ncclSystemError ? absl::UnknownError(text) : absl::InternalError(text);
  }

  ncclResult_t Add(const NcclOp& op, ncclComm_t comm, cudaStream_t stream) const {
    const ncclDataType_t type = Translate(op.dtype);
    const ncclRedOp_t reduction = Translate(op.op);
    switch (op.verb) {
      case Verb::kAllReduce:
        return ncclAllReduce(op.from, op.to, op.count, type, reduction, comm, stream);
      case Verb::kBroadcast:
        return ncclBroadcast(op.from, op.to, op.count, type, op.root, comm, stream);
      case Verb::kReduce:
        return ncclReduce(op.from, op.to, op.count, type, reduction, op.root, comm, stream);
      case Verb::kAllGather:
        return ncclAllGather(op.from, op.to, op.count, type, comm, stream);
      case Verb::kReduceScatter:
        return ncclReduceScatter(op.from, op.to, op.count, type, reduction, comm, stream);
      case Verb::kSend:
        return ncclSend(op.from, op.count, type, op.root, comm, stream);
      case Verb::kRecv:
        return ncclRecv(op.to, op.count, type, op.root, comm, stream);
      default:
        return ncclInvalidUsage;
    }
  }
};

}  // namespace

absl::StatusOr<const Nccl*> Nccl::Load() {
  static const LoadedNccl* const nccl = new LoadedNccl();
  RINGMEND_TRY(nccl->status);
  return nccl;
}

}  // namespace ringmend
