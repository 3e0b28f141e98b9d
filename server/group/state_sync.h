// `sync` under on-failure=continue, on the members and on the learners that it admits.
#pragma once

#include "collectives/base/silence_timer.h"
#include "collectives/host/host_communicator.h"
#include "collectives/host/undo_log.h"
#include "health/membership/pending_call.h"
#include "server/control/membership_driver.h"
#include "server/group/call_timeout.h"
#include "server/transport/connection_manager.h"

namespace ringmend {

// For the thread that runs a collective.
class StateSync {
 public:
  // `state` holds the copy of the call's tensors that is sent or received.
  StateSync(const Settings& settings, MembershipDriver& membership, ConnectionManager& connections,
            UndoLog& state)
      : settings_(settings), membership_(membership), connections_(connections), state_(state) {}

  // One attempt of a member. The donor sends its state to the learners that are waiting.
  absl::Status Run(PendingCall& pending, const Call& call, uint64_t number, Pager* pager,
                   HostCommunicator& host, const Waiter& epoch_waiter);

  // A learner starts its timeout with BeginWaiting, and repeats AwaitState until it is admitted.
  // That sleeps once in `waiter`, or receives the state if a donor has connected.
  void BeginWaiting(const Call& call);
  absl::Status AwaitState(const Call& call, Waiter& waiter);

 private:
  absl::Status SendState(const Call& call, Epoch epoch, const Member& learner,
                         const Waiter& epoch_waiter);
  absl::Status ReceiveState(const Call& call, Peer donor, const Waiter& group_waiter);

  const Settings& settings_;
  MembershipDriver& membership_;
  ConnectionManager& connections_;
  UndoLog& state_;
  CallTimeout timeout_;
  SilenceTimer waited_;
};

}  // namespace ringmend
