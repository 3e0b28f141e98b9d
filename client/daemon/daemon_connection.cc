#include "client/daemon/daemon_connection.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "collectives/base/errors.h"
#include "collectives/base/interrupt.h"
#include "collectives/base/socket.h"

namespace ringmend {
namespace {

namespace local = v1::local;

constexpr absl::Duration kRetryInterval = absl::Milliseconds(5);
constexpr size_t kLongestReason = 1024;

// The daemon's first answer.
absl::StatusOr<local::Reply> Greet(MessageSocket& wire, const local::Request& hello,
                                   Waiter& waiter) {
  if (!wire.TrustedPeer()) return absl::PermissionDeniedError("it belongs to another user");
  RINGMEND_TRY(wire.Send(hello.SerializeAsString(), waiter));
  const absl::StatusOr<absl::string_view> message = wire.Receive(waiter);
  if (!message.ok()) return message.status();
  local::Reply reply;
  if (!reply.ParseFromArray(message->data(), static_cast<int>(message->size())) ||
      !(reply.has_welcome() || reply.done().code() != 0)) {
    return absl::UnavailableError("it is not a Ringmend daemon");
  }
  return reply;
}

}  // namespace

absl::StatusOr<std::shared_ptr<DaemonConnection>> DaemonConnection::Connect(
    const std::string& socket, const std::map<std::string, std::string>& settings,
    absl::Duration patience) {
  RINGMEND_TRY(UnixAddress::Parse(socket).status());
  absl::StatusOr<Fd> connection = ConnectUnix(socket);
  Waiter waiter([&](absl::Duration waited) {
    if (waited < patience) return absl::OkStatus();
    return absl::DeadlineExceededError(absl::StrCat(
        "no daemon answered at unix:", socket, " within ", absl::FormatDuration(patience), ": ",
        connection.ok() ? "it accepts and stays silent" : connection.status().message()));
  });
  for (; !connection.ok(); connection = ConnectUnix(socket)) {
    if (absl::IsPermissionDenied(connection.status())) return connection.status();
    RINGMEND_TRY(waiter.Sleep({}, kRetryInterval));
  }

  local::Request request;
  request.mutable_hello()->set_version(RINGMEND_VERSION);
  request.mutable_hello()->mutable_settings()->insert(settings.begin(), settings.end());
  auto wire = std::make_unique<MessageSocket>(std::move(*connection));
  const absl::StatusOr<local::Reply> reply = Greet(*wire, request, waiter);
  if (absl::IsUnavailable(reply.status()) || absl::IsPermissionDenied(reply.status())) {
    return absl::AbortedError(
        absl::StrCat("cannot use the daemon at unix:", socket, ": ", reply.status().message()));
  }
  if (!reply.ok()) return reply.status();
  if (reply->has_done()) return OutcomeOf(reply->done()).status();
  return std::shared_ptr<DaemonConnection>(
      new DaemonConnection(socket, std::move(wire), reply->welcome()));
}

DaemonConnection::DaemonConnection(std::string socket, std::unique_ptr<MessageSocket> wire,
                                   local::Welcome welcome)
    : socket_(std::move(socket)),
      wire_(std::move(wire)),
      welcome_(std::move(welcome)),
      thread_([this] { Listen(); }) {}

void DaemonConnection::Listen() {
  const MessageSocket::Pulse pulse{absl::Nanoseconds(welcome_.beat_nanos()),
                                   absl::Nanoseconds(welcome_.silence_nanos())};
  const absl::Status seen = wire_->Converse(pulse, waiter_, [this](absl::string_view message) {
    local::Reply reply;
    if (!reply.ParseFromArray(message.data(), static_cast<int>(message.size()))) {
      return absl::UnavailableError("it sent a malformed reply");
    }
    absl::MutexLock lock(&mutex_);
    if (!joined_) joined_ = OutcomeOf(reply.done());
    return absl::OkStatus();
  });
  LoseDaemon(seen).IgnoreError();
}

absl::StatusOr<Outcome> DaemonConnection::AwaitJoined() {
  const auto known = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return joined_.has_value() || !end_.ok();
  };
  for (;;) {
    if (InterruptRequested()) Abort(std::string(Interrupted().message()));
    absl::MutexLock lock(&mutex_);
    if (mutex_.AwaitWithTimeout(absl::Condition(&known), kInterruptInterval)) {
      return joined_ ? *joined_ : end_;
    }
  }
}

absl::StatusOr<Session*> DaemonConnection::TakeSession() {
  absl::MutexLock lock(&mutex_);
  RINGMEND_TRY(end_);
  if (idle_.empty()) {
    absl::StatusOr<std::unique_ptr<Session>> session = Session::Open(socket_, welcome_.key());
    if (!session.ok()) return session.status();
    return sessions_.emplace_back(*std::move(session)).get();
  }
  Session* session = idle_.back();
  idle_.pop_back();
  return session;
}

absl::StatusOr<Outcome> DaemonConnection::With(absl::FunctionRef<absl::Status(Session&)> request) {
  const absl::StatusOr<Session*> session = TakeSession();
  const absl::Status status = session.ok() ? request(**session) : session.status();
  if (!status.ok()) {
    if (!absl::IsUnavailable(status)) Abort(std::string(status.message()));
    return LoseDaemon(status);
  }
  absl::StatusOr<Outcome> outcome = OutcomeOf((*session)->done());
  absl::MutexLock lock(&mutex_);
  idle_.push_back(*session);
  return outcome;
}

absl::Status DaemonConnection::End(const absl::Status& cause) {
  absl::MutexLock lock(&mutex_);
  if (!end_.ok()) return end_;
  if (absl::IsAborted(cause) && joined_ && joined_->ok()) Log(rank(), cause.message());
  for (const std::unique_ptr<Session>& session : sessions_) session->Abort(cause);
  return end_ = cause;
}

absl::Status DaemonConnection::LoseDaemon(const absl::Status& seen) {
  absl::Status cause = End(absl::AbortedError(absl::StrCat(
      "this rank is out: it lost its daemon at unix:", socket_, ": ", seen.message())));
  if (absl::IsAborted(cause)) wire_->HangUp();
  return cause;
}

void DaemonConnection::Abort(const std::string& reason) {
  local::Request request;
  request.set_abort(reason.substr(0, kLongestReason));
  // There is room unless the daemon is frozen, and then it is not worth a wait.
  Waiter impatient([](absl::Duration) { return absl::CancelledError("no room"); });
  wire_->Send(request.SerializeAsString(), impatient).IgnoreError();
  End(absl::CancelledError(absl::StrCat("this rank has left: ", reason))).IgnoreError();
}

void DaemonConnection::Detach() {
  if (!thread_.joinable()) return;
  waiter_.Abort(End(absl::CancelledError("the group is closed")));
  thread_.join();
  wire_->HangUp();
  absl::MutexLock lock(&mutex_);
  idle_.clear();
  sessions_.clear();
}

}  // namespace ringmend
