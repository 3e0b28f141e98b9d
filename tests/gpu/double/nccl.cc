// The double's NCCL: communicators, group calls and the rules for them.
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <thread>
#include <utility>

#include "tests/gpu/double/device.h"
#include "tests/gpu/double/kernel.h"

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)

// It is never freed, so that a use after its abort is seen.
struct ncclComm {
  ringmend::gpu_double::Mesh mesh;
  std::thread::id owner = std::this_thread::get_id();
  bool blocking = false;
  bool gone = false;
  // An asynchronous call's thread runs until the caller has polled and received its result.
  std::thread call;
  std::atomic<bool> call_over = false;
  std::atomic<ncclResult_t> error = ncclSuccess;
  // Its kernels run one after another, whatever their streams.
  uint64_t launched = 0;
  std::atomic<uint64_t> finished = 0;
};

namespace ringmend::gpu_double {
namespace {

struct Group {
  int depth = 0;
  ncclComm* comm = nullptr;
  CUstream stream = nullptr;
  std::vector<Operation> operations;
  std::vector<ncclComm*> aborts;
};

thread_local Group group;
std::atomic<int> kernels_begun = 0;
std::atomic<int> kernels_running = 0;

void CheckOwner(const ncclComm* comm) {
  Require(comm != nullptr && !comm->gone, "a communicator was used after its abort");
  Require(comm->owner == std::this_thread::get_id(), "a second thread used a communicator");
}

ncclResult_t Begin(ncclComm& comm, std::function<void()> work) {
  if (comm.blocking) {
    work();
    return comm.error;
  }
  comm.call_over = false;
  comm.call = std::thread([&comm, work = std::move(work)] {
    usleep(100);  // So that a caller that does not wait for it is ahead of it.
    work();
    comm.call_over = true;
  });
  return ncclInProgress;
}

// A socket that listens at, or else has tried to reach, the address of `rank`. Negative on failure.
int SocketAt(const ncclUniqueId& id, int rank, bool listens) {
  sockaddr_un address{.sun_family = AF_UNIX};
  std::snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "%.60s-%d", id.internal, rank);
  const auto* name = reinterpret_cast<const sockaddr*>(&address);
  const int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
  const bool works = listens ? bind(fd, name, sizeof address) == 0 && listen(fd, SOMAXCONN) == 0
                             : connect(fd, name, sizeof address) == 0;
  if (!works) close(fd);
  return works ? fd : -1;
}

void Connect(Mesh& mesh, const ncclUniqueId& id) {
  const auto until = [&](const std::function<bool()>& done) {
    WaitUntil([&] { return mesh.aborted || done(); });
    return !mesh.aborted;
  };
  if (!until([] { return Fault("hang-init") == 0; })) return;
  const int listener = SocketAt(id, mesh.rank, /*listens=*/true);
  Require(listener >= 0, "an id and a rank were used twice");
  for (size_t peer = 0; peer < mesh.out.size(); ++peer) {
    int& fd = mesh.out[peer];
    if (until([&] { return (fd = SocketAt(id, peer, /*listens=*/false)) >= 0; })) {
      send(fd, &mesh.rank, sizeof mesh.rank, MSG_NOSIGNAL);
    }
  }
  for (size_t accepted = 0; accepted < mesh.in.size(); ++accepted) {
    int fd = -1;
    int peer = 0;
    if (until([&] { return (fd = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC)) >= 0; }) &&
        until([&] { return recv(fd, &peer, sizeof peer, MSG_DONTWAIT) == sizeof peer; })) {
      mesh.in.at(peer) = fd;
    }
  }
  close(listener);
}

ncclResult_t Init(ncclComm_t* made, int size, const ncclUniqueId& id, int rank, bool blocking) {
  CurrentDevice();
  Require(rank >= 0 && rank < size, "a rank is out of range");
  Require(blocking || std::getenv("NCCL_SOCKET_IFNAME") != nullptr, "no interface was named");
  ncclComm& comm = *(*made = new ncclComm());
  comm.blocking = blocking;
  comm.mesh.rank = rank;
  comm.mesh.out = comm.mesh.in = std::vector(size, -1);
  return Begin(comm, [&comm, id] { Connect(comm.mesh, id); });
}

void Kernel(ncclComm& comm, uint64_t turn, const std::vector<Operation>& operations) {
  ++kernels_running;
  WaitUntil([&] { return comm.mesh.aborted || comm.finished == turn; });
  const int number = ++kernels_begun;
  if (number == Fault("fail")) {
    usleep(Fault("fail-after"));
    Scribble(operations, comm.mesh);
    comm.error = ncclSystemError;
  } else if (number == Fault("hang") || !Run(operations, comm.mesh)) {
    if (number != Fault("hang") && Fault("silent-peers") == 0) comm.error = ncclRemoteError;
    WaitUntil([&] { return comm.mesh.aborted.load(); });
    Scribble(operations, comm.mesh);
  }
  ++comm.finished;
  --kernels_running;
}

// Like the real one, it waits for the kernels of all communicators.
void Abort(const std::vector<ncclComm*>& comms) {
  for (ncclComm* comm : comms) comm->mesh.aborted = true;
  WaitUntil([] { return kernels_running == 0 && Fault("hang-abort") == 0; });
  for (ncclComm* comm : comms) {
    if (comm->call.joinable()) comm->call.join();
    for (const int fd : comm->mesh.out) close(fd);
    for (const int fd : comm->mesh.in) close(fd);
  }
}

ncclResult_t Add(ncclComm* comm, CUstream stream, const Operation& operation) {
  CheckOwner(comm);
  Require(!comm->call.joinable(), "a call was made while another was in progress");
  Require(group.comm == nullptr || (group.comm == comm && group.stream == stream),
          "the double takes one communicator and one stream in a group call");
  Require(operation.label.root >= 0 && operation.label.root < std::ssize(comm->mesh.in),
          "a root is out of range");
  ncclGroupStart();
  group.comm = comm;
  group.stream = stream;
  group.operations.push_back(operation);
  return ncclGroupEnd();
}

}  // namespace

extern "C" {

ncclResult_t ncclGetVersion(int* version) {
  *version = Fault("version") == 0 ? NCCL_VERSION_CODE : Fault("version");
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclRemoteError ? "remote process exited" : "unhandled system error";
}

const char* ncclGetLastError(ncclComm_t /*comm*/) { return ""; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  uint64_t random = 0;
  Require(getrandom(&random, sizeof random, 0) == sizeof random, "no random numbers");
  std::snprintf(id->internal, sizeof id->internal, "gpu-double-%lx", random);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  return Init(comm, size, id, rank, /*blocking=*/true);
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  Require(config->size == sizeof *config && config->blocking == 0,
          "only a non-blocking communicator is safe to abort");
  return Init(comm, size, id, rank, /*blocking=*/false);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  CheckOwner(comm);
  if (comm->call.joinable() && comm->call_over) comm->call.join();
  *state = comm->call.joinable() ? ncclInProgress : comm->error.load();
  if (const int delay = Fault("slow-poll"); delay > 0) usleep(delay);
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  CheckOwner(comm);
  comm->gone = true;
  ncclGroupStart();
  group.aborts.push_back(comm);
  return ncclGroupEnd();
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  WaitUntil([&] { return comm->finished == comm->launched; });
  return ncclCommAbort(comm);
}

ncclResult_t ncclGroupStart() {
  ++group.depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  Require(group.depth > 0, "no group call is open");
  if (--group.depth > 0) return ncclSuccess;
  const Group ended = std::exchange(group, {});
  Require(ended.aborts.empty() || ended.comm == nullptr, "a group call both launches and aborts");
  if (!ended.aborts.empty()) Abort(ended.aborts);
  if (ended.comm == nullptr) return ncclSuccess;
  return Begin(*ended.comm, [ended, turn = ended.comm->launched++] {
    Enqueue(ended.stream, [ended, turn] { Kernel(*ended.comm, turn, ended.operations); });
  });
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return Add(comm, stream, {{Kind::kAllReduce, type, op, 0, count}, from, to});
}

ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  return Add(comm, stream, {{Kind::kBroadcast, type, ncclSum, root, count}, from, to});
}

ncclResult_t ncclReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  return Add(comm, stream, {{Kind::kReduce, type, op, root, count}, from, to});
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return Add(comm, stream, {{Kind::kAllGather, type, ncclSum, 0, count}, from, to});
}

ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return Add(comm, stream, {{Kind::kReduceScatter, type, op, 0, count}, from, to});
}

ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return Add(comm, stream, {{Kind::kSend, type, ncclSum, peer, count}, from, nullptr});
}

ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return Add(comm, stream, {{Kind::kRecv, type, ncclSum, peer, count}, nullptr, to});
}

}  // extern "C"
}  // namespace ringmend::gpu_double
// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
