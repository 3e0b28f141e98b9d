// The gRPC sides of a job's workers, all in this process.
#pragma once

#include <future>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "gtest/gtest.h"
#include "server/config/port.h"
#include "server/control/control_plane.h"

namespace ringmend::test {

testing::AssertionResult Says(const absl::Status& status, absl::StatusCode code,
                              const std::vector<std::string>& texts);

// A message that a Node records as "RANK wrote TEXT".
inline Envelope Text(std::string text) {
  return {.kind = Envelope::Kind::kNcclId, .body = std::move(text)};
}

// One ControlPlane, which starts to join at once, and all that it is told.
class Node : private ControlPlane::Listener {
 public:
  explicit Node(const SettingTexts& texts);
  ~Node() override;

  absl::Status Joined() { return joining_.get().status(); }  // Waits.
  const std::vector<PeerInfo>& peers() { return **joining_.get(); }
  ControlPlane& control() { return *control_; }
  Prober& prober() { return control_->prober(); }
  Messenger& messenger() { return control_->messenger(); }
  Waiter& waiter() { return waiter_; }
  const Settings& settings() const { return settings_; }

  // Waits for that many events, and returns all so far.
  std::vector<std::string> Events(size_t count);
  std::unique_ptr<Link> NextLink();  // Waits.

 private:
  void OnLost(const WorkerLoss& loss, const absl::Status& cause) override;
  void OnClosed(const PeerInfo& peer, const CloseNotice& notice) override;
  void OnTick() override {}
  void OnGroupFailed(GroupId group, const absl::Status& cause) override;
  void OnMessage(Rank from, PeerMessage message) override;
  void OnLink(const LinkHello& hello, std::unique_ptr<Link> link) override;
  // Its own rank.
  absl::StatusOr<RankAssignment> AssignRanks(int /*count*/) override {
    return absl::UnavailableError("it has no membership");
  }
  CallProgress ProgressIn(GroupId /*group*/) override { return {Sequence(settings_.rank)}; }
  void Record(std::string event);

  const Settings settings_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<std::string> events_;
  std::vector<std::unique_ptr<Link>> links_;
  Waiter waiter_;
  std::unique_ptr<ControlPlane> control_;
  std::shared_future<absl::StatusOr<PeerTable>> joining_;
};

class Job {
 public:
  explicit Job(int size, SettingTexts settings = {});

  // With `changes` to the job's settings.
  std::unique_ptr<Node> Make(int rank, SettingTexts changes = {}) const;
  Node& Start(int rank, const SettingTexts& changes = {});
  void Stop(int rank) { nodes_[rank].reset(); }
  // Starts the ranks that are not running, and waits until all have joined.
  testing::AssertionResult Form();

  Node& operator[](int rank) { return *nodes_[rank]; }
  std::string AddressOf(int rank) const;  // One beyond the last rank is spare.

 private:
  std::vector<ReservedPort> ports_;
  SettingTexts settings_;
  std::vector<std::unique_ptr<Node>> nodes_;
};

}  // namespace ringmend::test
