// TLS 1.3 on a socket that does not block.
#pragma once

#include <openssl/types.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "collectives/base/bytes.h"
#include "collectives/tls/buffered_socket.h"
#include "collectives/tls/context.h"

namespace ringmend {

// One thread uses a session at a time. It borrows its socket, and need not keep its context.
class TlsSession {
 public:
  // AES-GCM is safe for about 2^24 records under one key (RFC 8446, section 5.5). A link can carry
  // that many within minutes, and OpenSSL does not update the key by itself.
  static constexpr uint64_t kRecordsPerKey = uint64_t{1} << 22;

  // A session that cannot be set up has a failure().
  static std::unique_ptr<TlsSession> Accept(const TlsContext& context, int socket);
  // The server's certificate must name `host`.
  static std::unique_ptr<TlsSession> Connect(const TlsContext& context, int socket,
                                             std::string host);
  TlsSession(const TlsSession&) = delete;
  TlsSession& operator=(const TlsSession&) = delete;
  ~TlsSession();

  // Takes the handshake as far as it can, and returns whether it is complete. If it is not, and
  // there is no failure(), poll the socket for handshake_events() and call it again. A client
  // learns only from its first Receive that the server has refused its certificate.
  bool Handshake();
  int16_t handshake_events() const;

  // Like SendSome and ReceiveSome, after the handshake. Send counts only bytes that the kernel has
  // taken, but it may have encrypted more: the next Send must start with the rest of `bytes`.
  std::optional<size_t> Send(Bytes bytes);
  std::optional<size_t> Receive(MutableBytes out);

  // Whether Send or Receive may move bytes even though the socket is not ready.
  bool CanSendWithoutSocket() const;
  bool CanReceiveWithoutSocket() const { return !needs_input_; }

  // Why the session is over, or OK. The code is UNAUTHENTICATED if either end refused the other's
  // certificate, UNIMPLEMENTED if the peer does not speak TLS, UNAVAILABLE if the connection ended,
  // RESOURCE_EXHAUSTED if this process is out of memory, and otherwise DATA_LOSS.
  const absl::Status& failure() const { return failure_; }

  void set_records_per_key(uint64_t records) { records_per_key_ = records; }

 private:
  TlsSession(const TlsContext& context, int socket);

  bool Encrypt(Bytes bytes);
  // Passes what the socket has received to OpenSSL. False if there was nothing.
  bool Fill();
  // Sets failure() from OpenSSL's error, and sends the peer the alert that goes with it.
  void Fail();

  BufferedSocket socket_;
  std::string host_;
  SSL* ssl_ = nullptr;
  size_t encrypted_ = 0;  // Bytes that have been encrypted, and that Send has not counted yet.
  bool needs_input_ = false;
  uint64_t records_ = 0;  // Sent under the current key.
  uint64_t records_per_key_ = kRecordsPerKey;
  absl::Status failure_;
};

}  // namespace ringmend
