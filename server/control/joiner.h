// How workers find each other, whatever the order in which they start.
#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "collectives/base/waiter.h"
#include "server/control/control.h"
#include "server/rpc/peer_server.h"

namespace ringmend {

// The version of peer.proto, and of what travels on links.
inline constexpr uint32_t kPeerProtocol = 1;

// Fails if this worker's name stands for a loopback address here while its peers are elsewhere, as
// it does with the 127.0.1.1 line in Debian's /etc/hosts.
absl::Status CheckReachable(const Settings& settings);

// Gathers every rank's card by gossip among neighbours. Thread-safe.
//
// Two workers of one job that disagree on a setting both stop. If they are of different jobs, by
// their tokens or peers, the younger stops and the elder waits on.
class Joiner {
 public:
  Joiner(const Settings& settings, const PeerInfo& own);

  absl::StatusOr<std::vector<PeerInfo>> Run(PeerServer& server, Waiter& waiter);

  // Whether the job is still forming, and `rank` has turned up for it.
  bool IsGathering(int rank);

  // Whom a replacement is told about.
  void SetMembers(const std::vector<PeerInfo>& members);

  grpc::Status OnHello(const v1::HelloRequest& request, v1::HelloResponse& response);
  grpc::Status OnStranger(const v1::HelloRequest& request, const std::string& why);

 private:
  struct Contact {
    Incarnation incarnation{};  // Zero until it has answered.
    size_t told = 0;            // How much of `log_` it has.
    size_t heard = 0;           // How much of its log this worker has.
    bool in_flight = false;
    absl::Duration due;
    absl::Duration backoff;
    std::string problem = "no answer";
  };

  // Returns how long to sleep, or nothing when it is done.
  std::optional<absl::Duration> Step(PeerServer& server);
  void SayFarewell(PeerClient& client, const absl::Status& cause);

  // The rest need the lock.
  std::optional<absl::Duration> Gossip(PeerClient& client);
  void Greet(PeerClient& client, int rank, Contact& contact);
  v1::HelloRequest Compose(int rank, const Contact& contact) const;
  void OnGreeted(int rank, size_t told, const v1::HelloResponse& response);
  void OnRebuffed(int rank, const grpc::Status& status);
  grpc::Status Vet(const v1::HelloRequest& request);
  grpc::Status Compare(const v1::HelloRequest& request);
  bool IsReplacement(const v1::HelloRequest& request) const;
  void Widen(absl::Duration now);
  grpc::Status Stranger(const v1::HelloRequest& request, const std::string& why);
  grpc::Status Disagree(int rank, const std::string& why);
  void Merge(const google::protobuf::RepeatedPtrField<v1::PeerInfo>& cards);
  void Fail(absl::Status cause, bool tell_peers);
  bool Complete() const { return found_running_ || cards_.size() == settings_.peers.size(); }
  bool Mends() const { return settings_.on_failure == OnFailure::kContinue; }
  std::vector<int> Absent() const;
  std::string DescribeAbsent() const;
  std::string Name(int rank) const;

  const Settings& settings_;
  const SettingTexts shared_;
  const v1::WorkerId own_;
  const absl::Duration born_;

  std::mutex mutex_;
  Waiter* waiter_ = nullptr;
  std::vector<v1::PeerInfo> log_;  // In the order in which they came.
  std::map<int, size_t> cards_;    // By rank, its latest card in `log_`.
  std::map<int, Contact> contacts_;
  absl::Duration widened_;
  std::vector<PeerInfo> members_;  // Of the running job.
  bool found_running_ = false;     // This worker is a replacement.
  // A worker that listens elsewhere than its entry in `peers` first looks whether that is taken.
  bool may_be_second_;
  absl::Status unbound_;  // Why it does not listen yet.
  absl::Status failure_;
  bool tell_peers_ = false;
  int strangers_ = 0;
  std::map<int, std::string> refusals_;  // By the rank that a stranger claimed, the latest reason.
};

}  // namespace ringmend
