#include "collectives/tls/session.h"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <poll.h>

#include <algorithm>
#include <cerrno>
#include <utility>

namespace ringmend {
namespace {

constexpr size_t kRecordBytes = SSL3_RT_MAX_PLAIN_LENGTH;
// How much is encrypted for one system call.
constexpr size_t kBatchBytes = size_t{128} << 10;
// There must also be room for the batch's headers and tags, and for a key update.
static_assert(BufferedSocket::kBytes >= kBatchBytes + kSmallPageBytes);

absl::Status ConnectionEnded() { return absl::UnavailableError("the connection was closed"); }

// Starts a call to OpenSSL, whose failure is then told from the error queue and from errno.
void ClearErrors() {
  ERR_clear_error();
  errno = 0;
}

absl::Status StatusOfLibraryError() {
  const int reason = ERR_GET_REASON(ERR_peek_error());
  const bool is_from_libssl = ERR_GET_LIB(ERR_peek_error()) == ERR_LIB_SSL;
  const std::string text = TakeOpenSslError();
  switch (is_from_libssl ? reason : 0) {
    case SSL_R_WRONG_VERSION_NUMBER:
    case SSL_R_PACKET_LENGTH_TOO_LONG:
    case SSL_R_HTTP_REQUEST:
      return absl::UnimplementedError("it does not use TLS (" + text + ")");
    case SSL_R_PEER_DID_NOT_RETURN_A_CERTIFICATE:
      return absl::UnauthenticatedError("it has no certificate, and tls-ca requires one");
    case SSL_R_SSLV3_ALERT_BAD_CERTIFICATE:
    case SSL_R_SSLV3_ALERT_CERTIFICATE_EXPIRED:
    case SSL_R_SSLV3_ALERT_CERTIFICATE_UNKNOWN:
    case SSL_R_SSLV3_ALERT_UNSUPPORTED_CERTIFICATE:
    case SSL_R_TLSV1_ALERT_UNKNOWN_CA:
    case SSL_R_TLSV13_ALERT_CERTIFICATE_REQUIRED:
      return absl::UnauthenticatedError("it refused this worker's certificate (" + text + ")");
    default:
      return absl::DataLossError("TLS failed: " + text);
  }
}

}  // namespace

TlsSession::TlsSession(const TlsContext& context, int socket) : socket_(socket) {
  ClearErrors();
  ssl_ = SSL_new(context.get());
  BIO* bio = ssl_ != nullptr ? socket_.NewBio() : nullptr;
  if (bio == nullptr) {
    failure_ = absl::ResourceExhaustedError("it cannot start TLS: " + TakeOpenSslError());
    return;
  }
  SSL_set_bio(ssl_, bio, bio);
}

TlsSession::~TlsSession() { SSL_free(ssl_); }

std::unique_ptr<TlsSession> TlsSession::Accept(const TlsContext& context, int socket) {
  std::unique_ptr<TlsSession> session(new TlsSession(context, socket));
  if (session->failure_.ok()) SSL_set_accept_state(session->ssl_);
  return session;
}

std::unique_ptr<TlsSession> TlsSession::Connect(const TlsContext& context, int socket,
                                                std::string host) {
  std::unique_ptr<TlsSession> session(new TlsSession(context, socket));
  if (!session->failure_.ok()) return session;
  session->host_ = std::move(host);
  SSL_set_connect_state(session->ssl_);
  SSL_set_verify(session->ssl_, SSL_VERIFY_PEER, nullptr);
  if (!RequireHost(SSL_get0_param(session->ssl_), session->host_)) session->Fail();
  return session;
}

bool TlsSession::Handshake() {
  while (failure_.ok()) {
    ClearErrors();
    const int error = SSL_get_error(ssl_, SSL_do_handshake(ssl_));
    if (error != SSL_ERROR_NONE && error != SSL_ERROR_WANT_READ && error != SSL_ERROR_WANT_WRITE) {
      Fail();
      break;
    }
    const std::optional<bool> flushed = socket_.Flush();
    if (!flushed) failure_ = ConnectionEnded();
    if (!flushed.value_or(false)) break;
    if (error == SSL_ERROR_NONE) return true;
    if (error == SSL_ERROR_WANT_READ && !Fill()) break;
  }
  return false;
}

int16_t TlsSession::handshake_events() const {
  return failure_.ok() && socket_.has_output() ? POLLOUT : POLLIN;
}

// A connection that takes no more bytes is no failure(), since what it has received can be read.
std::optional<size_t> TlsSession::Send(Bytes bytes) {
  size_t done = 0;
  while (done < bytes.size()) {
    const Bytes batch = bytes.subspan(done, std::min(bytes.size() - done, kBatchBytes));
    const bool is_encrypted = failure_.ok() && (encrypted_ > 0 || Encrypt(batch));
    const std::optional<bool> flushed = is_encrypted ? socket_.Flush() : std::nullopt;
    if (!flushed && done == 0) return std::nullopt;
    if (!flushed.value_or(false)) break;
    const size_t sent = std::min(encrypted_, batch.size());
    encrypted_ -= sent;
    done += sent;
  }
  return done;
}

bool TlsSession::CanSendWithoutSocket() const { return encrypted_ > 0 && !socket_.has_output(); }

bool TlsSession::Encrypt(Bytes bytes) {
  ClearErrors();
  const bool updates_key = records_ >= records_per_key_;
  if (updates_key) records_ = 0;
  records_ += (bytes.size() + kRecordBytes - 1) / kRecordBytes;
  if ((updates_key && SSL_key_update(ssl_, SSL_KEY_UPDATE_NOT_REQUESTED) != 1) ||
      SSL_write_ex(ssl_, bytes.data(), bytes.size(), &encrypted_) != 1) {
    Fail();
  }
  return failure_.ok();
}

std::optional<size_t> TlsSession::Receive(MutableBytes out) {
  size_t done = 0;
  // It reads the socket once at most. Once there is something to return, another system call would
  // only delay a short message, and a peer that sends records without data must not hold the
  // thread.
  for (bool may_fill = true;
       done < out.size() && failure_.ok() &&
       (!needs_input_ || (done == 0 && std::exchange(may_fill, false) && Fill()));) {
    if (done == 0) ClearErrors();
    size_t size = 0;
    const int result = SSL_read_ex(ssl_, out.data() + done, out.size() - done, &size);
    if (result == 1) {
      done += size;
      needs_input_ = SSL_pending(ssl_) == 0 && !socket_.has_input();
    } else if (SSL_get_error(ssl_, result) == SSL_ERROR_WANT_READ) {
      needs_input_ = true;
    } else {
      Fail();
    }
  }
  return done > 0 || failure_.ok() ? std::optional(done) : std::nullopt;
}

bool TlsSession::Fill() {
  const std::optional<size_t> size = socket_.Fill();
  if (!size) failure_ = ConnectionEnded();
  needs_input_ = !socket_.has_input();
  return !needs_input_;
}

void TlsSession::Fail() {
  const auto verdict = static_cast<int>(SSL_get_verify_result(ssl_));
  if (errno == ENOMEM) {
    failure_ = absl::ResourceExhaustedError("it is out of memory");
  } else if (verdict != X509_V_OK) {
    failure_ = absl::UnauthenticatedError("its certificate " + DescribeVerifyError(verdict, host_));
  } else {
    failure_ = StatusOfLibraryError();
  }
  ERR_clear_error();
  socket_.Flush();
}

}  // namespace ringmend
