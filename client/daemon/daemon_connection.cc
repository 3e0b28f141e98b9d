#include "client/daemon/daemon_connection.h"

#include "absl/strings/str_cat.h"
#include "collectives/base/errors.h"
#include "collectives/base/interrupt.h"
#include "collectives/base/socket.h"

namespace ringmend {
namespace {

namespace local = v1::local;

constexpr absl::Duration kRetryInterval = absl::Milliseconds(5);
constexpr size_t kMaxReasonBytes = 1024;

// Sends `hello`, and returns the daemon's Welcome or its refusal.
absl::StatusOr<local::Reply> Handshake(MessageSocket& socket, const local::Request& hello,
                                       Waiter& waiter) {
  if (!socket.TrustedPeer()) return absl::PermissionDeniedError("it belongs to another user");
  RINGMEND_TRY(socket.Send(hello.SerializeAsString(), waiter));
  RINGMEND_ASSIGN(const absl::string_view message, socket.Receive(waiter));
  local::Reply reply;
  if (!reply.ParseFromArray(message.data(), static_cast<int>(message.size())) ||
      !(reply.has_welcome() || reply.done().code() != 0)) {
    return absl::UnavailableError("it is not a Ringmend daemon");
  }
  return reply;
}

}  // namespace

absl::StatusOr<std::shared_ptr<DaemonConnection>> DaemonConnection::Connect(
    const std::string& path, const std::map<std::string, std::string>& settings,
    absl::Duration timeout) {
  RINGMEND_TRY(UnixAddress::Parse(path).status());
  absl::StatusOr<Fd> connection = ConnectUnix(path);
  Waiter waiter([&](absl::Duration waited) {
    if (waited < timeout) return absl::OkStatus();
    return absl::DeadlineExceededError(absl::StrCat(
        "no daemon answered at unix:", path, " within ", absl::FormatDuration(timeout), ": ",
        connection.ok() ? "it accepts and stays silent" : connection.status().message()));
  });
  for (; !connection.ok(); connection = ConnectUnix(path)) {
    if (absl::IsPermissionDenied(connection.status())) return connection.status();
    RINGMEND_TRY(waiter.Sleep({}, kRetryInterval));
  }

  local::Request request;
  request.mutable_hello()->set_version(RINGMEND_VERSION);
  request.mutable_hello()->mutable_settings()->insert(settings.begin(), settings.end());
  auto socket = std::make_unique<MessageSocket>(std::move(*connection));
  const absl::StatusOr<local::Reply> reply = Handshake(*socket, request, waiter);
  if (absl::IsUnavailable(reply.status()) || absl::IsPermissionDenied(reply.status())) {
    return absl::AbortedError(
        absl::StrCat("cannot use the daemon at unix:", path, ": ", reply.status().message()));
  }
  if (!reply.ok()) return reply.status();
  if (reply->has_done()) return OutcomeOf(reply->done()).status();
  return std::shared_ptr<DaemonConnection>(
      new DaemonConnection(path, std::move(socket), reply->welcome()));
}

DaemonConnection::DaemonConnection(std::string path, std::unique_ptr<MessageSocket> socket,
                                   local::Welcome welcome)
    : path_(std::move(path)),
      socket_(std::move(socket)),
      welcome_(std::move(welcome)),
      thread_([this] { RunHeartbeats(); }) {}

void DaemonConnection::RunHeartbeats() {
  const MessageSocket::Heartbeat pulse{absl::Nanoseconds(welcome_.beat_nanos()),
                                       absl::Nanoseconds(welcome_.silence_nanos())};
  const absl::Status seen =
      socket_->RunHeartbeats(pulse, waiter_, [this](absl::string_view message) {
        local::Reply reply;
        if (!reply.ParseFromArray(message.data(), static_cast<int>(message.size()))) {
          return absl::UnavailableError("it sent a malformed reply");
        }
        const MutexLock lock(mutex_);
        if (!joined_) joined_ = OutcomeOf(reply.done());
        joined_or_failed_.notify_all();
        return absl::OkStatus();
      });
  OnDaemonLost(seen).IgnoreError();
}

absl::StatusOr<Outcome> DaemonConnection::WaitForJoin() {
  const auto finished = [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return joined_.has_value() || !failure_.ok();
  };
  for (;;) {
    if (InterruptRequested()) Abort(std::string(Interrupted().message()));
    const MutexLock lock(mutex_);
    if (joined_or_failed_.wait_for(mutex_, absl::ToChronoNanoseconds(kInterruptInterval),
                                   finished)) {
      return joined_ ? *joined_ : failure_;
    }
  }
}

absl::StatusOr<Session*> DaemonConnection::AcquireSession() {
  const MutexLock lock(mutex_);
  RINGMEND_TRY(failure_);
  if (idle_.empty()) {
    RINGMEND_ASSIGN(std::unique_ptr<Session> session, Session::Open(path_, welcome_.key()));
    return sessions_.emplace_back(std::move(session)).get();
  }
  Session* session = idle_.back();
  idle_.pop_back();
  return session;
}

absl::StatusOr<Outcome> DaemonConnection::WithSession(
    absl::FunctionRef<absl::Status(Session&)> request) {
  const absl::StatusOr<Session*> session = AcquireSession();
  const absl::Status status = session.ok() ? request(**session) : session.status();
  if (!status.ok()) {
    if (!absl::IsUnavailable(status)) Abort(std::string(status.message()));
    return OnDaemonLost(status);
  }
  absl::StatusOr<Outcome> outcome = OutcomeOf((*session)->done());
  const MutexLock lock(mutex_);
  idle_.push_back(*session);
  return outcome;
}

absl::Status DaemonConnection::Fail(const absl::Status& cause) {
  const MutexLock lock(mutex_);
  if (!failure_.ok()) return failure_;
  if (absl::IsAborted(cause) && joined_ && joined_->ok()) Log(rank(), cause.message());
  for (const std::unique_ptr<Session>& session : sessions_) session->Abort(cause);
  joined_or_failed_.notify_all();
  return failure_ = cause;
}

absl::Status DaemonConnection::OnDaemonLost(const absl::Status& error) {
  absl::Status cause = Fail(absl::AbortedError(
      absl::StrCat("this rank is out: it lost its daemon at unix:", path_, ": ", error.message())));
  if (absl::IsAborted(cause)) socket_->HangUp();
  return cause;
}

void DaemonConnection::Post(const local::Request& request) {
  // The socket is full only if the daemon is frozen, and then waiting would not help.
  Waiter no_wait([](absl::Duration) { return absl::CancelledError("no room"); });
  socket_->Send(request.SerializeAsString(), no_wait).IgnoreError();
}

void DaemonConnection::Abort(const std::string& reason) {
  local::Request request;
  request.set_abort(reason.substr(0, kMaxReasonBytes));
  Post(request);
  Fail(absl::CancelledError(absl::StrCat("this rank has left: ", reason))).IgnoreError();
}

void DaemonConnection::Disconnect() {
  if (!thread_.joinable()) return;
  waiter_.Abort(Fail(absl::CancelledError("the group is closed")));
  thread_.join();
  socket_->HangUp();
  const MutexLock lock(mutex_);
  idle_.clear();
  sessions_.clear();
}

}  // namespace ringmend
