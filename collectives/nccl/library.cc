#include "collectives/nccl/library.h"

#include <nccl.h>

#include <cstring>

#include "absl/strings/str_cat.h"
#include "collectives/base/errors.h"
#include "collectives/base/resources.h"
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

// Older releases do not defer an abort's work to the end of its group.
constexpr int kOldestVersion = NCCL_VERSION(2, 27, 0);
constexpr int kShrinkVersion = NCCL_VERSION(2, 27, 3);
constexpr int kRevokeVersion = NCCL_VERSION(2, 28, 7);
constexpr int kGrowVersion = NCCL_VERSION(2, 29, 2);
constexpr int kShrinkAbort = 1;  // NCCL_SHRINK_ABORT: the child shares nothing with its parent.

static_assert(NcclConfig::kUnset == NCCL_CONFIG_UNDEF_INT);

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
    case DType::kFloat8E4M3:
      return ncclFloat8e4m3;
    case DType::kFloat8E5M2:
      return ncclFloat8e5m2;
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

// It refers to `given`.
ncclConfig_t Translate(const NcclConfig& given) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 1;
  config.minCTAs = given.min_ctas;
  config.maxCTAs = given.max_ctas;
  config.cgaClusterSize = given.cga_cluster_size;
  if (!given.net_name.empty()) config.netName = given.net_name.c_str();
  return config;
}

ncclComm_t AsComm(void* comm) { return static_cast<ncclComm_t>(comm); }
ncclComm_t* AsCommPointer(void*& comm) { return reinterpret_cast<ncclComm_t*>(&comm); }

class LoadedNccl final : public Nccl {
 public:
  LoadedNccl() {
    Symbols symbols("NCCL", "libnccl.so.2");
    RINGMEND_NCCL_FUNCTIONS(RINGMEND_FIND_SYMBOL)
    status = symbols.status();
    if (!status.ok()) return;
    if (ncclGetVersion(&version) != ncclSuccess || version < kOldestVersion) {
      status = absl::InvalidArgumentError(absl::StrCat("GPU tensors need NCCL ",
                                                       NameVersion(kOldestVersion),
                                                       " or newer, not ", NameVersion(version)));
      return;
    }
    if (version >= kShrinkVersion) symbols.Find("ncclCommShrink", shrink_);
    if (version >= kRevokeVersion) symbols.Find("ncclCommRevoke", revoke_);
    if (version >= kGrowVersion) symbols.Find("ncclCommGetUniqueId", new_grow_id_);
    if (version >= kGrowVersion) symbols.Find("ncclCommGrow", grow_);
  }

  Features features() const override {
    return {shrink_ != nullptr, revoke_ != nullptr, grow_ != nullptr};
  }

  absl::StatusOr<std::string> NewId(void* parent) const override {
    Id id{version};
    RINGMEND_TRY(Check(parent != nullptr ? new_grow_id_(AsComm(parent), &id.unique)
                                         : ncclGetUniqueId(&id.unique)));
    return std::string(reinterpret_cast<const char*>(&id), sizeof id);
  }

  absl::Status Poll(void* comm) const override {
    ncclResult_t state = ncclSuccess;
    RINGMEND_TRY(Check(ncclCommGetAsyncError(AsComm(comm), &state)));
    return Check(state);
  }

  absl::Status InGroup(absl::FunctionRef<absl::Status()> body) const override {
    RINGMEND_TRY(Check(ncclGroupStart()));
    absl::Status first = CatchExhaustion(body);
    first.Update(Check(ncclGroupEnd()));
    return first;
  }

  absl::Status Init(const std::string& id, int index, int size, const NcclConfig& config,
                    void*& comm) const override {
    RINGMEND_ASSIGN(const ncclUniqueId unique, ParseId(id));
    ncclConfig_t translated = Translate(config);
    return Check(ncclCommInitRankConfig(AsCommPointer(comm), size, unique, index, &translated));
  }

  absl::Status Shrink(void* parent, std::vector<int> excluded, void*& comm) const override {
    return Check(shrink_(AsComm(parent), excluded.data(), static_cast<int>(excluded.size()),
                         AsCommPointer(comm), nullptr, kShrinkAbort));
  }

  absl::Status Grow(void* parent, const std::string& id, int index, int size,
                    const NcclConfig& config, void*& comm) const override {
    RINGMEND_ASSIGN(const ncclUniqueId unique, ParseId(id));
    ncclConfig_t translated = Translate(config);
    const bool is_new = parent == nullptr;
    return Check(grow_(AsComm(parent), size, is_new || index == 0 ? &unique : nullptr,
                       is_new ? index : -1, AsCommPointer(comm), &translated));
  }

  absl::Status Add(void* comm, const NcclOp& op, void* stream) const override {
    return Check(AddOp(op, AsComm(comm), static_cast<cudaStream_t>(stream)));
  }

  absl::Status Revoke(void* comm) const override { return Check(revoke_(AsComm(comm), 0)); }
  absl::Status Abort(void* comm) const override { return Check(ncclCommAbort(AsComm(comm))); }

  RINGMEND_NCCL_FUNCTIONS(RINGMEND_DECLARE_SYMBOL)
  absl::Status status;
  int version = 0;

 private:
  absl::Status Check(ncclResult_t result) const {
    if (result == ncclSuccess) return absl::OkStatus();
    if (result == ncclInProgress) {
      return absl::InternalError("NCCL's communicator does not block: unset NCCL_COMM_BLOCKING");
    }
    const absl::string_view last = absl::NullSafeStringView(ncclGetLastError(nullptr));
    const std::string text =
        absl::StrCat("NCCL failed: ", ncclGetErrorString(result), last.empty() ? "" : ": ", last);
    if (result == ncclRemoteError) return absl::UnavailableError(text);
    // NCCL reports a truncated message from a peer that has died as an internal error.
    const bool unclear = result == ncclSystemError || result == ncclInternalError;
    return unclear ? absl::UnknownError(text) : absl::InternalError(text);
  }

  absl::StatusOr<ncclUniqueId> ParseId(const std::string& id) const {
    Id parsed;
    if (id.size() != sizeof parsed) return absl::InternalError("a malformed NCCL id arrived");
    std::memcpy(&parsed, id.data(), sizeof parsed);
    if (parsed.version == version) return parsed.unique;
    return absl::InternalError(
        absl::StrCat("ranks have different versions of NCCL: ", NameVersion(parsed.version),
                     " and ", NameVersion(version)));
  }

  ncclResult_t AddOp(const NcclOp& op, ncclComm_t comm, cudaStream_t stream) const {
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

  // Null if the loaded version lacks them. The header may lack them too.
  ncclResult_t (*shrink_)(ncclComm_t, int*, int, ncclComm_t*, ncclConfig_t*, int) = nullptr;
  ncclResult_t (*revoke_)(ncclComm_t, int) = nullptr;
  ncclResult_t (*new_grow_id_)(ncclComm_t, ncclUniqueId*) = nullptr;
  ncclResult_t (*grow_)(ncclComm_t, int, const ncclUniqueId*, int, ncclComm_t*,
                        ncclConfig_t*) = nullptr;
};

}  // namespace

absl::StatusOr<const Nccl*> Nccl::Load() {
  static const LoadedNccl* const nccl = new LoadedNccl();
  RINGMEND_TRY(nccl->status);
  return nccl;
}

}  // namespace ringmend
