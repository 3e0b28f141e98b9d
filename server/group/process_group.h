// One group, as its worker runs it.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "collectives/call.h"
#include "collectives/host/staging_buffer.h"
#include "server/config/settings.h"
#include "server/control/control.h"
#include "server/group/closed_groups.h"
#include "server/group/flight_recorder.h"
#include "server/group/match_queue.h"
#include "server/group/nccl_comm_factory.h"
#include "server/transport/connection_manager.h"
#include "server/transport/wait_queue.h"

namespace ringmend {

// What the teams of one worker share.
struct Site {
  explicit Site(Settings given) : settings(std::move(given)) {}

  const Settings settings;
  ConnectionManager connections{settings};
  FlightRecorder recorder{settings};
  WaitQueue wait_queue;  // Is nudged by every letter, finish and failure.
  MatchQueue match_queue;
  ClosedGroups finishes;
  NcclCommFactory gpus{*this};
  std::unique_ptr<Control> control;
  std::vector<PeerInfo> cards;  // By rank, as they were when this worker joined.
  // Takes this rank out of the job.
  std::function<void(const std::string& reason)> leave;
  // Fails every team, on a loss that this worker has announced itself.
  std::function<void(const absl::Status& cause)> fail;
};

// Thread-safe. Its worker must outlive it.
class ProcessGroup {
 public:
  explicit ProcessGroup(Site& site) : recorder_(site.recorder) {}
  virtual ~ProcessGroup() = default;

  virtual GroupId id() const = 0;
  virtual Members members() const = 0;

  // Runs a call that CheckCall accepts, on the calling thread. Collectives run one at a time;
  // transfers run beside them and beside each other.
  absl::StatusOr<Outcome> Run(const Call& call, Pager* pager);

  // The rest is for the worker.

  // Shows that data moves between all members, before the first call.
  virtual absl::Status WarmUp() = 0;
  // Fails pending and later calls. The first cause sticks.
  virtual void Abort(const absl::Status& cause) = 0;
  // Some rank has finished.
  virtual void Wake() = 0;
  // After Abort: waits for a pending collective, and closes the links.
  virtual void Disband() = 0;

  virtual Sequence begun() const = 0;
  virtual Sequence completed() const = 0;
  // "all_reduce (call 7)" while one is pending, and otherwise empty.
  virtual std::string Pending() const = 0;

 private:
  virtual absl::StatusOr<Outcome> Perform(const Call& call, Pager* pager) = 0;

  FlightRecorder& recorder_;
};

}  // namespace ringmend
