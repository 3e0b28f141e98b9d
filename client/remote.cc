#include "client/remote.h"

#include <utility>
#include <vector>

#include "client/attachment.h"
#include "collectives/errors.h"

namespace ringmend {
namespace {

constexpr uint64_t kWholeJob = 0;

class Remote final : public Backend {
 public:
  Remote(std::shared_ptr<Attachment> attachment, uint64_t group, Members members)
      : attachment_(std::move(attachment)), group_(group), members_(std::move(members)) {}

  int rank() const override { return attachment_->rank(); }
  Members members() const override { return members_; }
  bool continues() const override { return attachment_->continues(); }

  absl::StatusOr<Outcome> Run(const Call& call) override {
    return attachment_->With([&](Session& session) { return session.Run(group_, call, rank()); });
  }

  absl::StatusOr<std::unique_ptr<Backend>> Subgroup(std::vector<int> ranks) override {
    v1::local::Request request;
    request.mutable_subgroup()->set_parent(group_);
    request.mutable_subgroup()->mutable_ranks()->Add(ranks.begin(), ranks.end());
    uint64_t group = 0;
    const absl::StatusOr<Outcome> outcome = attachment_->With([&](Session& session) {
      RINGMEND_TRY(session.Ask(request));
      group = session.done().group();
      return absl::OkStatus();
    });
    if (!outcome.ok()) return outcome.status();
    return std::make_unique<Remote>(attachment_, group, outcome->members);
  }

  void Close() override {
    v1::local::Request request;
    request.set_close(group_);
    attachment_->With([&](Session& session) { return session.Ask(request); }).IgnoreError();
    if (group_ == kWholeJob) attachment_->Detach();
  }

  void Abort(const std::string& reason) override { attachment_->Abort(reason); }

 private:
  const std::shared_ptr<Attachment> attachment_;
  const uint64_t group_;
  const Members members_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Backend>> ConnectDaemon(
    const std::string& socket, const std::map<std::string, std::string>& settings,
    absl::Duration patience) {
  const auto attachment = Attachment::Connect(socket, settings, patience);
  if (!attachment.ok()) return attachment.status();
  const absl::StatusOr<Outcome> joined = (*attachment)->AwaitJoined();
  if (!joined.ok()) return joined.status();
  return std::make_unique<Remote>(*attachment, kWholeJob, joined->members);
}

}  // namespace ringmend
