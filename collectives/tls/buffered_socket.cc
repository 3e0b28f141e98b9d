#include "collectives/tls/buffered_socket.h"

#include <openssl/bio.h>

#include <algorithm>

#include "collectives/base/socket.h"

namespace ringmend {

BIO* BufferedSocket::NewBio() {
  static const BIO_METHOD* const kMethod = [] {
    BIO_METHOD* method = BIO_meth_new(BIO_get_new_index() | BIO_TYPE_SOURCE_SINK, "ringmend");
    if (method == nullptr) return method;
    BIO_meth_set_write_ex(method, Write);
    BIO_meth_set_read_ex(method, Read);
    // The handshake fails unless its flush succeeds. The session then calls Flush.
    BIO_meth_set_ctrl(
        method, [](BIO*, int command, auto, void*) { return command == BIO_CTRL_FLUSH ? 1L : 0L; });
    return method;
  }();
  BIO* bio = kMethod != nullptr ? BIO_new(kMethod) : nullptr;
  if (bio == nullptr) return nullptr;
  BIO_set_data(bio, this);
  BIO_set_init(bio, 1);
  return bio;
}

int BufferedSocket::Write(BIO* bio, const char* data, size_t size, size_t* done) {
  auto& self = *static_cast<BufferedSocket*>(BIO_get_data(bio));
  *done = std::min(size, kBytes - self.written_);
  CopyBytes(std::as_bytes(std::span(data, *done)), self.output_->data() + self.written_);
  self.written_ += *done;
  BIO_clear_retry_flags(bio);
  if (*done == 0) BIO_set_retry_write(bio);
  return *done > 0 ? 1 : 0;
}

int BufferedSocket::Read(BIO* bio, char* out, size_t size, size_t* done) {
  auto& self = *static_cast<BufferedSocket*>(BIO_get_data(bio));
  *done = std::min(size, self.unread_.size());
  CopyBytes(self.unread_.first(*done), reinterpret_cast<std::byte*>(out));
  self.unread_ = self.unread_.subspan(*done);
  BIO_clear_retry_flags(bio);
  if (*done == 0) BIO_set_retry_read(bio);
  return *done > 0 ? 1 : 0;
}

std::optional<bool> BufferedSocket::Flush() {
  if (!has_output()) return true;
  const std::optional<size_t> size = SendSome(socket_, {output_->data() + sent_, written_ - sent_});
  if (!size) return std::nullopt;
  sent_ += *size;
  if (has_output()) return false;
  sent_ = written_ = 0;
  return true;
}

std::optional<size_t> BufferedSocket::Fill() {
  const std::optional<size_t> size = ReceiveSome(socket_, *input_);
  unread_ = {input_->data(), size.value_or(0)};
  return size;
}

}  // namespace ringmend
