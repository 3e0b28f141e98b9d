#include "client/daemon/daemon_backend.h"

#include "client/daemon/daemon_connection.h"
#include "collectives/base/errors.h"

namespace ringmend {
namespace {

constexpr uint64_t kWorld = 0;

class DaemonBackend final : public Backend {
 public:
  DaemonBackend(std::shared_ptr<DaemonConnection> connection, uint64_t group, Members members)
      : Backend(connection->rank(), std::move(members), connection->continues()),
        connection_(std::move(connection)),
        group_(group) {}

  absl::StatusOr<Outcome> Run(const Call& call) override {
    return connection_->WithSession(
        [&](Session& session) { return session.Run(group_, call, rank()); });
  }

  absl::StatusOr<std::unique_ptr<Backend>> Subgroup(std::vector<int> ranks) override {
    v1::local::Request request;
    request.mutable_subgroup()->set_parent(group_);
    request.mutable_subgroup()->mutable_ranks()->Add(ranks.begin(), ranks.end());
    uint64_t group = 0;
    const absl::StatusOr<Outcome> outcome = connection_->WithSession([&](Session& session) {
      RINGMEND_TRY(session.RoundTrip(request));
      group = session.done().group();
      return absl::OkStatus();
    });
    if (!outcome.ok()) return outcome.status();
    return std::make_unique<DaemonBackend>(connection_, group, outcome->members);
  }

  void BeginClose(const std::vector<PendingTransfer>& pending) override {
    v1::local::Request request;
    request.mutable_begin_close()->set_group(group_);
    for (const PendingTransfer& transfer : pending) {
      v1::local::BeginClose::Transfer& entry = *request.mutable_begin_close()->add_pending();
      entry.set_sends(transfer.verb == Verb::kSend);
      entry.set_peer(transfer.peer);
      entry.set_tag(transfer.tag);
    }
    Notify(request);
  }

  void Close() override {
    v1::local::Request request;
    request.set_close(group_);
    Notify(request);
    if (group_ == kWorld) connection_->Disconnect();
  }

  void Abort(const std::string& reason) override { connection_->Abort(reason); }

  void AbortSubgroup() override {
    v1::local::Request request;
    request.set_abort_subgroup(group_);
    Notify(request);
  }

 private:
  // For a request that is moot once the daemon is lost.
  void Notify(const v1::local::Request& request) {
    connection_->WithSession([&](Session& session) { return session.RoundTrip(request); })
        .IgnoreError();
  }

  const std::shared_ptr<DaemonConnection> connection_;
  const uint64_t group_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Backend>> ConnectDaemon(
    const std::string& path, const std::map<std::string, std::string>& settings,
    absl::Duration timeout) {
  RINGMEND_ASSIGN(const auto connection, DaemonConnection::Connect(path, settings, timeout));
  RINGMEND_ASSIGN(const Outcome joined, connection->WaitForJoin());
  return std::make_unique<DaemonBackend>(connection, kWorld, joined.members);
}

}  // namespace ringmend
