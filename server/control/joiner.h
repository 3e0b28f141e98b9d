// How workers find each other, whatever the order in which they start.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "collectives/base/waiter.h"
#include "health/detector/gossip_log.h"
#include "server/control/peer_directory.h"
#include "server/rpc/access.h"
#include "server/rpc/peer_server.h"

namespace ringmend {

// Fails if this worker's name stands for a loopback address here while its peers are elsewhere, as
// it does with the 127.0.1.1 line in Debian's /etc/hosts.
absl::Status CheckReachable(const Settings& settings);

// Gathers every rank's PeerInfo by gossip among neighbours. Thread-safe.
//
// Two workers of one job that disagree on a setting both stop. If they are of different jobs, by
// their tokens or peers, the one that started later stops and the other keeps waiting.
class Joiner {
 public:
  // It adds workers to `directory` as they appear, and tells replacements of its members.
  Joiner(const Settings& settings, const PeerInfo& own, PeerDirectory& directory);

  // See ControlPlane::Join.
  absl::StatusOr<PeerTable> Run(PeerServer& server, Waiter& waiter);

  grpc::Status OnHello(const v1::HelloRequest& request, v1::HelloResponse& response);
  // For a hello without the job's token.
  grpc::Status OnUnauthorized(const v1::HelloRequest& request, const std::string& why);

 private:
  struct Neighbour {
    Incarnation incarnation{};  // Zero until it has answered.
    size_t sent_up_to = 0;      // Its cursor in `log_`.
    size_t received_up_to = 0;  // This worker's cursor in its log.
    bool in_flight = false;
    absl::Duration due;
    absl::Duration exchanged;  // When the two last swapped their news.
    absl::Duration backoff;
    grpc::Status error;                 // Of the last hello that failed.
    std::string problem = "no answer";  // That error in words, as of the last report.
    std::string tls_problem;  // The latest one. It is kept, because the peer may have given up.
  };

  // Returns how long to sleep, or nothing when it is done.
  std::optional<absl::Duration> Step(PeerServer& server);
  void AnnounceFailure(PeerClient& client) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  std::optional<absl::Duration> Gossip(PeerClient& client) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void SendHello(PeerClient& client, int rank, Neighbour& neighbour)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  v1::HelloRequest MakeHello(int rank, const Neighbour& neighbour) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void ReadLog(Identity reader, size_t cursor,
               google::protobuf::RepeatedPtrField<v1::PeerInfo>& out) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void OnHelloReply(int rank, size_t sent_up_to, const v1::HelloResponse& response)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void OnHelloError(int rank, const grpc::Status& status) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  grpc::Status Validate(const v1::HelloRequest& request) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  grpc::Status CompareSettings(const v1::HelloRequest& request)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool IsReplacement(const v1::HelloRequest& request) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void AddNeighbours(absl::Duration now) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  grpc::Status RefuseOtherJob(const v1::HelloRequest& request, const std::string& why)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  grpc::Status RefuseMismatch(int rank, const std::string& why)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Merge(const google::protobuf::RepeatedPtrField<v1::PeerInfo>& peers, Identity source)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Fail(absl::Status cause, bool tell_peers) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  bool Complete() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return found_running_ || latest_.size() == job_size_;
  }
  bool OnFailureIsContinue() const { return settings_.on_failure == OnFailure::kContinue; }
  std::vector<int> Absent() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Updates the `problem` of the ranks that DescribeAbsent names. It releases the lock meanwhile.
  void DiagnoseAbsent() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::string DescribeAbsent() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  std::string Name(int rank) const;

  const Settings& settings_;
  const SettingTexts shared_;
  const size_t job_size_;
  const v1::WorkerId own_;
  const absl::Duration started_;

  PeerDirectory& directory_;

  Mutex mutex_;
  Waiter* waiter_ ABSL_GUARDED_BY(mutex_) = nullptr;
  GossipLog<v1::PeerInfo> log_ ABSL_GUARDED_BY(mutex_);
  std::map<int, size_t> latest_
      ABSL_GUARDED_BY(mutex_);  // By rank, the position of its latest PeerInfo in `log_`.
  std::map<int, Neighbour> neighbours_ ABSL_GUARDED_BY(mutex_);
  absl::Duration neighbours_added_ ABSL_GUARDED_BY(mutex_);
  std::vector<PeerInfo> running_members_
      ABSL_GUARDED_BY(mutex_);                          // If it has found the job running.
  bool found_running_ ABSL_GUARDED_BY(mutex_) = false;  // This worker is a replacement.
  // A worker that listens elsewhere than its entry in `peers` first sends a hello to that
  // entry, in case another worker has its rank.
  bool checking_own_address_ ABSL_GUARDED_BY(mutex_);
  absl::Status unbound_ ABSL_GUARDED_BY(mutex_);  // Why it does not listen yet.
  absl::Status failure_ ABSL_GUARDED_BY(mutex_);
  bool tell_peers_ ABSL_GUARDED_BY(mutex_) = false;
  int refusals_logged_ ABSL_GUARDED_BY(mutex_) = 0;
  std::map<int, std::string> refusals_
      ABSL_GUARDED_BY(mutex_);  // By the rank that a refused worker claimed, the latest reason.
};

}  // namespace ringmend
