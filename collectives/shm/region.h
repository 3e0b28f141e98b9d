// Memory that processes on one host share. It has no name, so it ends with the last of them, and
// takes no room in /dev/shm.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>

#include "absl/status/statusor.h"
#include "collectives/base/fd.h"
#include "collectives/link.h"

namespace ringmend {

// Thread-safe.
class Region {
 public:
  enum class Use : uint8_t {
    kLink,    // Both sides write, and neither needs the file again.
    kBorrow,  // This process only reads.
    kLend,    // Find knows it, so links may lend parts of it.
  };

  // Zeroed. Its pages are freed with it, even if others still map them, when it is for kLend.
  static absl::StatusOr<std::shared_ptr<Region>> Create(size_t size, Use use);
  // Maps a region of another process. A file that could shrink is refused, as that means SIGBUS.
  static absl::StatusOr<std::shared_ptr<Region>> Adopt(Fd file, Use use);
  // The region for kLend that holds all of `bytes`, if there is one.
  static std::shared_ptr<Region> Find(Bytes bytes);

  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;
  ~Region();

  std::byte* data() const { return data_; }
  size_t size() const { return size_; }
  uint64_t id() const { return id_; }  // No other region of this process ever has it.
  int fd() const { return file_.get(); }
  void CloseFile() { file_ = {}; }

  // Puts a private copy at the same address. Other processes keep the old pages.
  void Privatize();
  // True from before the copy begins.
  bool privatized() const { return privatized_; }

 private:
  Region(Fd file, std::byte* data, size_t size);

  Fd file_;
  std::byte* const data_;
  const size_t size_;
  const uint64_t id_;
  bool listed_ = false;
  std::once_flag privatizing_;
  std::atomic<bool> privatized_ = false;
  std::atomic<pid_t> owner_ = 0;  // The process that frees its pages, if any does.
};

}  // namespace ringmend
