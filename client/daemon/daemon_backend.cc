#include "client/daemon/daemon_backend.h"

#include <utility>
#include <vector>

#include "client/daemon/daemon_connection.h"
#include "collectives/base/errors.h"

namespace ringmend {
namespace {

constexpr uint64_t kWholeJob = 0;

class DaemonBackend final : public Backend {
 public:
  DaemonBackend(std::shared_ptr<DaemonConnection> connection, uint64_t group, Members members)
      : connection_(std::move(connection)), group_(group), members_(std::move(members)) {}

  int rank() const override { return connection_->rank(); }
  Members members() const override { return members_; }
  bool continues() const override { return connection_->continues(); }

  absl::StatusOr<Outcome> Run(const Call& call) override {
    return connection_->With([&](Session& session) { return session.Run(group_, call, rank()); });
  }

  absl::StatusOr<std::unique_ptr<Backend>> Subgroup(std::vector<int> ranks) override {
    v1::local::Request request;
    request.mutable_subgroup()->set_parent(group_);
    request.mutable_subgroup()->mutable_ranks()->Add(ranks.begin(), ranks.end());
    uint64_t group = 0;
    const absl::StatusOr<Outcome> outcome = connection_->With([&](Session& session) {
      RINGMEND_TRY(session.Ask(request));
      group = session.done().group();
      return absl::OkStatus();
    });
    if (!outcome.ok()) return outcome.status();
    return std::make_unique<DaemonBackend>(connection_, group, outcome->members);
  }

  void Close() override {
    v1::local::Request request;
    request.set_close(group_);
    connection_->With([&](Session& session) { return session.Ask(request); }).IgnoreError();
    if (group_ == kWholeJob) connection_->Detach();
  }

  void Abort(const std::string& reason) override { connection_->Abort(reason); }

 private:
  const std::shared_ptr<DaemonConnection> connection_;
  const uint64_t group_;
  const Members members_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Backend>> ConnectDaemon(
    const std::string& socket, const std::map<std::string, std::string>& settings,
    absl::Duration patience) {
  const auto connection = DaemonConnection::Connect(socket, settings, patience);
  if (!connection.ok()) return connection.status();
  const absl::StatusOr<Outcome> joined = (*connection)->AwaitJoined();
  if (!joined.ok()) return joined.status();
  return std::make_unique<DaemonBackend>(*connection, kWholeJob, joined->members);
}

}  // namespace ringmend
