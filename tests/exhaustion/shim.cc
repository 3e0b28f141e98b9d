// A library for LD_PRELOAD that lists the points at which a process takes a resource, from the
// start of main on, or makes one of them fail.
//
//   EXHAUSTION_POINT=list           prints "point: RESOURCE ID" for each point
//   EXHAUSTION_POINT="RESOURCE ID"  fails that one, and prints "injected"
//   EXHAUSTION_LASTS=1              the shortage lasts, as under a limit on the process
//
// The ID of a `thread` or a `descriptor` is its place in the order of their creation. Allocations
// are too many for that, and their order varies, so the ID of `memory` stands for a call site: the
// instruction that allocates, with the instruction of the program that led to it. The first
// allocation there fails.
//
// Under a lasting shortage no more threads start, and the process gets only the memory and the
// descriptors that it has given back since.
#include <dlfcn.h>
#include <link.h>
#include <malloc.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <unwind.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <cinttypes>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <new>
#include <span>
#include <string_view>
#include <utility>

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
extern "C" {
void* __libc_malloc(size_t size);
void* __libc_calloc(size_t count, size_t size);
void* __libc_realloc(void* memory, size_t size);
void* __libc_memalign(size_t alignment, size_t size);
void __libc_free(void* memory);
}

namespace {

constexpr std::string_view kMemory = "memory";
constexpr std::string_view kThread = "thread";
constexpr std::string_view kDescriptor = "descriptor";

// These are set before main, and then only read.
bool listing = false;
bool lasts = false;
std::string_view target_resource;
uint64_t target_id = 0;
const void* program = nullptr;
std::array<const void*, 3> allocators;  // This library, and those of C and C++.

std::atomic<bool> injected = false;
std::atomic<int64_t> freed_bytes = 0;  // Since the injection, less those allocated since.
[[gnu::tls_model("initial-exec")]] thread_local bool unwinding = false;

// dprintf would allocate.
template <typename... Arguments>
void Print(const char* format, Arguments... arguments) {
  std::array<char, 64> line{};
  const int size = std::snprintf(line.data(), line.size(), format, arguments...);
  if (write(STDERR_FILENO, line.data(), size) != size) std::abort();
}

template <typename Function>
Function* Next(const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

// Identifies the program or library that holds `address` by its program headers, which are at its
// start. dladdr would also search the symbols, which is too slow for every allocation.
const void* ObjectOf(const void* address) {
  const auto visit = [](dl_phdr_info* object, size_t /*size*/, void* argument) {
    const void*& found = *static_cast<const void**>(argument);
    const uintptr_t offset = reinterpret_cast<uintptr_t>(found) - object->dlpi_addr;
    for (const auto& segment : std::span(object->dlpi_phdr, object->dlpi_phnum)) {
      if (segment.p_type == PT_LOAD && offset - segment.p_vaddr < segment.p_memsz) {
        found = object->dlpi_phdr;
        return 1;
      }
    }
    return 0;
  };
  return dl_iterate_phdr(visit, static_cast<void*>(&address)) != 0 ? address : nullptr;
}

// The upper half is the offset of the innermost frame outside `allocators`, and the lower half that
// of the innermost one in the program, if there is one.
uint64_t CallSite() {
  const auto visit = [](_Unwind_Context* frame, void* argument) {
    uint64_t& site = *static_cast<uint64_t*>(argument);
    const uintptr_t address = _Unwind_GetIP(frame);
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    const void* object = ObjectOf(reinterpret_cast<void*>(address));
    const uint64_t offset = address - reinterpret_cast<uintptr_t>(object);
    for (const void* allocator : allocators) {
      if (object == allocator) return _URC_NO_REASON;
    }
    if (site == 0) site = offset << 32;
    if (object == program) site |= offset;
    const bool may_be_target = listing || site >> 32 == target_id >> 32;
    return object != program && may_be_target ? _URC_NO_REASON : _URC_END_OF_STACK;
  };
  uint64_t site = 0;
  unwinding = true;
  _Unwind_Backtrace(visit, &site);
  unwinding = false;
  return site;
}

bool IsTarget(std::string_view resource, uint64_t id) {
  if (listing)
    Print("point: %.*s %" PRIu64 "\n", static_cast<int>(resource.size()), resource.data(), id);
  if (resource != target_resource || id != target_id || injected.exchange(true)) return false;
  Print("%s\n", "injected");
  return true;
}

bool IsShortOf(std::string_view resource) {
  return lasts && injected && resource == target_resource;
}

bool AllocationFails(size_t size) {
  if (unwinding || (!listing && target_resource != kMemory)) return false;
  if (IsShortOf(kMemory)) {
    const auto bytes = static_cast<int64_t>(size);
    if (freed_bytes.fetch_sub(bytes) >= bytes) return false;
    freed_bytes += bytes;
  } else if (injected || !IsTarget(kMemory, CallSite())) {
    return false;
  }
  errno = ENOMEM;
  return true;
}

bool DescriptorFails() {
  static std::atomic<uint64_t> count = 0;
  if (program == nullptr || !IsTarget(kDescriptor, count++)) return false;
  if (lasts) {
    const int lowest_free = dup(STDERR_FILENO);
    close(lowest_free);
    const rlimit limit{static_cast<rlim_t>(lowest_free), static_cast<rlim_t>(lowest_free)};
    setrlimit(RLIMIT_NOFILE, &limit);
  }
  errno = EMFILE;
  return true;
}

using Main = int(int, char**, char**);
Main* real_main = nullptr;

int ArmAndRunMain(int argc, char** argv, char** environment) {
  const char* variable = std::getenv("EXHAUSTION_POINT");
  const std::string_view point = variable != nullptr ? variable : "";
  program = ObjectOf(reinterpret_cast<void*>(real_main));
  allocators = {ObjectOf(reinterpret_cast<void*>(&CallSite)),
                ObjectOf(reinterpret_cast<void*>(&__libc_malloc)),
                ObjectOf(reinterpret_cast<void*>(&std::get_new_handler))};
  lasts = std::getenv("EXHAUSTION_LASTS") != nullptr;
  listing = point == "list";
  if (const size_t space = point.find(' '); space != std::string_view::npos) {
    target_id = std::strtoull(&point[space], nullptr, 10);
    target_resource = point.substr(0, space);
  }
  return real_main(argc, argv, environment);
}

}  // namespace

extern "C" {

int __libc_start_main(Main* main, int argc, char** argv, void* init, void* fini, void* loader_fini,
                      void* stack_end) {
  real_main = main;
  return Next<decltype(__libc_start_main)>("__libc_start_main")(ArmAndRunMain, argc, argv, init,
                                                                fini, loader_fini, stack_end);
}

void* malloc(size_t size) { return AllocationFails(size) ? nullptr : __libc_malloc(size); }

void* calloc(size_t count, size_t size) {
  return AllocationFails(count * size) ? nullptr : __libc_calloc(count, size);
}

void* realloc(void* memory, size_t size) {
  const size_t held = malloc_usable_size(memory);
  return size > held && AllocationFails(size - held) ? nullptr : __libc_realloc(memory, size);
}

void* aligned_alloc(size_t alignment, size_t size) {
  return AllocationFails(size) ? nullptr : __libc_memalign(alignment, size);
}

int posix_memalign(void** memory, size_t alignment, size_t size) {
  *memory = aligned_alloc(alignment, size);
  return *memory != nullptr ? 0 : ENOMEM;
}

void free(void* memory) {
  if (IsShortOf(kMemory)) freed_bytes += static_cast<int64_t>(malloc_usable_size(memory));
  __libc_free(memory);
}

int pthread_create(pthread_t* thread, const pthread_attr_t* attributes, void* (*run)(void*),
                   void* argument) {
  static std::atomic<uint64_t> count = 0;
  // The real function also leaves its system call's error in errno.
  if (IsShortOf(kThread) || IsTarget(kThread, count++)) return errno = EAGAIN;
  return Next<decltype(pthread_create)>("pthread_create")(thread, attributes, run, argument);
}

// A descriptor that arrives when none is free is dropped, as it is when `message` has no room for
// it.
ssize_t recvmsg(int socket, msghdr* message, int flags) {
  msghdr peek{.msg_iov = message->msg_iov, .msg_iovlen = message->msg_iovlen};
  const ssize_t peeked = syscall(SYS_recvmsg, socket, &peek, flags | MSG_PEEK);
  if (peeked < 0) return peeked;
  if ((peek.msg_flags & MSG_CTRUNC) != 0 && DescriptorFails()) message->msg_controllen = 0;
  return syscall(SYS_recvmsg, socket, message, flags);
}

// NOLINTBEGIN(bugprone-macro-parentheses)
#define MAKES_DESCRIPTOR(Result, failure, name, parameters, arguments)          \
  Result name parameters {                                                      \
    return DescriptorFails() ? failure : Next<decltype(name)>(#name) arguments; \
  }
// NOLINTEND(bugprone-macro-parentheses)

MAKES_DESCRIPTOR(int, -1, socket, (int family, int type, int protocol), (family, type, protocol))
MAKES_DESCRIPTOR(int, -1, accept4, (int socket, sockaddr* from, socklen_t* size, int flags),
                 (socket, from, size, flags))
MAKES_DESCRIPTOR(int, -1, eventfd, (unsigned count, int flags), (count, flags))
MAKES_DESCRIPTOR(int, -1, epoll_create1, (int flags), (flags))
MAKES_DESCRIPTOR(int, -1, memfd_create, (const char* name, unsigned flags), (name, flags))
MAKES_DESCRIPTOR(int, -1, signalfd, (int fd, const sigset_t* set, int flags), (fd, set, flags))
MAKES_DESCRIPTOR(int, -1, pipe, (int ends[2]), (ends))
MAKES_DESCRIPTOR(FILE*, nullptr, fopen, (const char* path, const char* mode), (path, mode))
MAKES_DESCRIPTOR(FILE*, nullptr, fopen64, (const char* path, const char* mode), (path, mode))
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
