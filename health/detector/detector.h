// The failure detector, as one worker sees it.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/time/time.h"
#include "health/detector/gossip_log.h"
#include "health/detector/probe.h"

namespace ringmend {

struct DetectorOptions {
  absl::Duration probe_interval;
  absl::Duration failure_timeout;
  // Whether a verdict binds the whole job. If not, it is only reported to this worker's driver.
  bool spread_verdicts = true;
};

// What a worker knows of one of its neighbours.
struct Reading {
  Identity peer;
  bool doubted = false;  // It has been silent for half the failure timeout.
  std::optional<absl::Duration> round_trip;
};

// Decides whom to probe and who is lost, and floods news. It has no thread, socket or clock, and is
// not thread-safe. `now` is any monotonic time. Its driver calls Poll after each event and at
// NextPoll(), and reports exactly one of OnAnswer and OnMiss for each probe.
//
// With T for the failure timeout, a neighbour is lost
//   - at once, if a probe misses conclusively;
//   - after T, if neither this worker nor the witnesses, asked from T/2 on, have heard from it;
//   - by about 2T, if others have heard from it but this worker's probes stay unanswered.
// Time for which this worker itself did not run is not counted.
class Detector {
 public:
  Detector(Identity self, DetectorOptions options) : self_(self), options_(options) {}

  // `members` is in rank order. Verdicts that were not spread are forgotten.
  void SetMembers(std::vector<Identity> members, absl::Duration now);
  void Watch(Rank peer);
  void Suspect(Rank peer);
  // News that begins here. It does not come out of TakeNews.
  void Announce(const Notice& notice);

  Answer OnProbe(const Probe& probe, absl::Duration now);
  void OnAnswer(Identity peer, const Answer& answer, absl::Duration now);
  void OnMiss(Identity peer, const Miss& miss, absl::Duration now);

  // Reaches the verdicts that are due, and returns the probes to send.
  std::vector<Probe> Poll(absl::Duration now);
  // How long from the last event until Poll is due. It may be zero.
  absl::Duration NextPoll() const;

  // What was learnt since the last call, oldest first. Nothing comes out before SetMembers.
  std::vector<Notice> TakeNews();
  // Whether every neighbour that is still there has all of this worker's news.
  bool Flushed() const;
  // Whether `worker` is known to be lost or to have left.
  bool IsGone(Identity worker) const;
  const std::vector<Identity>& members() const { return members_; }
  // How many members SetMembers has left out so far.
  size_t departures() const { return departures_; }
  const GossipLog& news() const { return news_; }
  std::vector<Reading> Readings() const;

 private:
  // All times are on `clock_`.
  struct Contact {
    absl::Duration answered;  // When it was last known to owe no answer.
    absl::Duration heard;     // That, or its last probe.
    absl::Duration vouched;   // That, or the last time that a witness heard from it.
    absl::Duration due;       // When to probe it next.
    absl::Duration sent;      // When the last probe left.
    std::optional<absl::Duration> round_trip;
    bool in_flight = false;
    bool sent_before_pause = false;
    int misses = 0;  // In a row.
    std::string last_miss;
    size_t told = 0;     // How much of the news it has,
    size_t telling = 0;  // and will have once it answers.
  };

  void Advance(absl::Duration now);
  absl::Duration BeatAfter(absl::Duration time) const;
  void Defer(Contact& contact) const;
  const Identity* Find(Rank rank) const;
  bool Leaving() const { return news_.FateOf(self_) != nullptr; }
  bool Matters(Identity peer) const;
  Contact* Befriend(Identity peer);
  void Rewire();
  Contact* Landed(Identity peer);
  void Learn(const Notice& notice, Identity source);

  absl::Duration Deadline(Identity peer, const Contact& contact) const;
  bool Doubted(const Contact& contact) const;
  void JudgeSilence(Identity peer);
  void Accuse(Identity peer, const std::string& seen);
  void Resign(const std::string& why);

  const Identity self_;
  const DetectorOptions options_;
  std::vector<Identity> members_;
  size_t departures_ = 0;
  std::map<Identity, Contact> contacts_;  // The neighbours.
  bool rewire_ = false;
  std::set<Identity> written_off_;  // Verdicts that were not spread.
  std::set<Identity> leavers_;      // Said so in an answer; their notice may still be on its way.

  GossipLog news_;
  std::vector<Notice> fresh_;

  absl::Duration clock_;  // Stands still while this worker does not run.
  std::optional<absl::Duration> last_event_;
  // A pause long enough to be declared lost in, after which no peer has answered yet.
  std::optional<absl::Duration> long_pause_;
};

}  // namespace ringmend
