// The buffers between OpenSSL and a socket that does not block. OpenSSL reads and writes only
// these, so that one system call carries many records, and none raises SIGPIPE.
#pragma once

#include <openssl/types.h>

#include <array>
#include <cstddef>
#include <memory>
#include <optional>

#include "collectives/base/bytes.h"

namespace ringmend {

class BufferedSocket {
 public:
  // The size of each direction's buffer.
  static constexpr size_t kBytes = size_t{132} << 10;

  // It borrows `socket`.
  explicit BufferedSocket(int socket) : socket_(socket) {}
  BufferedSocket(const BufferedSocket&) = delete;
  BufferedSocket& operator=(const BufferedSocket&) = delete;

  // OpenSSL's end of the buffers, which must not outlive this object. Null if memory is lacking.
  BIO* NewBio();

  // Sends what OpenSSL has written. Returns whether all of it went, or nothing if the connection
  // has ended.
  std::optional<bool> Flush();
  // Receives more for OpenSSL, which must have read all earlier input. The result is ReceiveSome's.
  std::optional<size_t> Fill();

  bool has_output() const { return sent_ < written_; }
  bool has_input() const { return !unread_.empty(); }

 private:
  // At the offset that malloc would give it, the kernel's copy meets the slow case of CopyBytes.
  struct alignas(kSmallPageBytes) Buffer : std::array<std::byte, kBytes> {};

  static int Write(BIO* bio, const char* data, size_t size, size_t* done);
  static int Read(BIO* bio, char* out, size_t size, size_t* done);

  const int socket_;
  const std::unique_ptr<Buffer> output_ = std::make_unique_for_overwrite<Buffer>();
  const std::unique_ptr<Buffer> input_ = std::make_unique_for_overwrite<Buffer>();
  size_t written_ = 0;  // Both are offsets in `output_`.
  size_t sent_ = 0;
  Bytes unread_;  // In `input_`.
};

}  // namespace ringmend
