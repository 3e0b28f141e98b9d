#include "client/embedded/embedded.h"

#include <atomic>
#include <mutex>
#include <utility>

#include "client/fork_guard.h"
#include "collectives/base/interrupt.h"
#include "server/worker.h"

namespace ringmend {
namespace {

// The worker, which stops when the whole job's group is closed, though groups may live on.
struct Host {
  Host() { ++running; }
  Host(const Host&) = delete;
  Host& operator=(const Host&) = delete;
  ~Host() { Stop(); }

  void Stop() {
    std::unique_lock lock(mutex);
    const std::unique_ptr<Worker> stopping = std::move(worker);
    lock.unlock();
    if (stopping) stopping->Close(Worker::kWorld);
    if (!std::exchange(stopped, true)) --running;
  }

  // gRPC does not survive a fork while it runs.
  static inline std::atomic<int> running = 0;
  static inline std::atomic<pid_t> process = 0;

  std::mutex mutex;
  std::unique_ptr<Worker> worker;
  bool stopped = false;
};

class Embedded final : public Backend {
 public:
  Embedded(std::shared_ptr<Host> host, std::shared_ptr<ProcessGroup> process_group)
      : host_(std::move(host)),
        rank_(host_->worker->settings().rank),
        continues_(host_->worker->settings().on_failure == OnFailure::kContinue),
        id_(process_group->id()),
        members_(process_group->members()),
        group_(std::move(process_group)) {}

  int rank() const override { return rank_; }
  Members members() const override { return members_; }
  bool continues() const override { return continues_; }
  absl::StatusOr<Outcome> Run(const Call& call) override { return group_->Run(call, nullptr); }

  absl::StatusOr<std::unique_ptr<Backend>> Subgroup(std::vector<int> ranks) override {
    absl::StatusOr<std::shared_ptr<ProcessGroup>> process_group =
        host_->worker->Subgroup(id_, std::move(ranks));
    if (!process_group.ok()) return process_group.status();
    return std::make_unique<Embedded>(host_, *std::move(process_group));
  }

  void Close() override {
    group_.reset();
    if (id_ == Worker::kWorld) return host_->Stop();
    host_->worker->Close(id_);
  }

  void Abort(const std::string& reason) override {
    const std::lock_guard lock(host_->mutex);
    if (host_->worker) host_->worker->Abort(reason);
  }

 private:
  const std::shared_ptr<Host> host_;
  const int rank_;
  const bool continues_;
  const GroupId id_;
  const Members members_;
  std::shared_ptr<ProcessGroup> group_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Backend>> StartEmbedded(Settings settings) {
  if (Host::running > 0 && Host::process != getpid()) return ForkGuard::Elsewhere();
  Host::process = getpid();
  auto host = std::make_shared<Host>();
  absl::StatusOr<std::unique_ptr<Worker>> worker = Worker::Start(std::move(settings));
  if (!worker.ok()) return worker.status();
  host->worker = *std::move(worker);
  if (absl::Status joined = host->worker->Join(); !joined.ok()) {
    if (IsInterrupted(joined)) host->worker->Abort(std::string(joined.message()));
    return joined;
  }
  return std::make_unique<Embedded>(host, host->worker->Find(Worker::kWorld));
}

}  // namespace ringmend
