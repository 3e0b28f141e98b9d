// The supervisor's rules under on-failure=continue: which ranks to kill and to replace, and when
// the job cannot go on.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "cli/launch/job.h"
#include "cli/launch/job_events.h"
#include "cli/launch/rank_processes.h"
#include "cli/launch/relay.h"

namespace ringmend {

// A rank's failure is the job's only if the job never went on without it.
class Replacer {
 public:
  Replacer(const Job& job, LocalRanks& ranks, JobEvents& events, Relay& relay)
      : job_(job), ranks_(ranks), events_(events), relay_(relay) {
    for (const int rank : job.joins() ? job.ranks() : std::vector<int>())
      trainers_[rank].admissions_before = 0;
  }

  void OnTrainerEnded(int rank);
  void OnDaemonFailed(int rank);
  // Kills the processes that the job has no use for. Returns the ranks to start again now.
  std::vector<int> OnTick();
  // The job is being stopped. From now on, no rank is replaced or killed for having been removed.
  void Stop() { stopped_ = true; }

  // Set once it is known that the job cannot go on.
  const std::optional<RankFailure>& fatal() const { return fatal_; }
  // Whether the cause is late ranks, which are then the only members still running.
  bool IsStuck() const;
  bool WillReplaceAny() const;
  int RespawnsLeft() const { return stopped_ ? 0 : job_.options().respawns - respawned_; }
  // Whether a trainer is running that the job has yet to admit.
  bool IsAnyJoining() const;
  // Those of `leaving` that are being replaced, or will be once their trainers have ended. The
  // caller knows that they are lost or about to leave, which may not show here yet.
  std::vector<int> ReplacementsComing(const std::vector<int>& leaving) const;
  // Whether workers that report `rank` as absent are waiting for it in vain. A replacement also
  // reports lost ranks as absent while it looks for the job.
  bool IsNeededToForm(int rank) const;

  // Whether the rank's latest trainer has been in the job.
  bool IsMember(int rank) const;
  // Of members, oldest first.
  const std::vector<RankFailure>& losses() const { return losses_; }
  // Why the rank's latest trainer, a replacement, did not join. Empty if it did.
  std::string DescribeReplacement(int rank) const;

 private:
  // What is known about a rank's latest trainer.
  struct Trainer {
    Deadline kill;
    bool killed_after_removal = false;
    bool awaits_replacement = false;
    // For a replacement: how many had been admitted to this rank before it started.
    std::optional<int> admissions_before;
    int failed_starts = 0;  // How many in a row failed without joining, up to this one.
    std::string failure;
    std::optional<int> timed_out_on;  // The late rank, if it failed just after a timeout.
  };

  void KillIfOutOfTheJob(int rank);
  void CheckForStuckRank();
  void Replace(int rank);
  bool IsLate(int rank, absl::Duration at) const;
  bool NeedsRespawn(int rank, bool is_leaving) const;
  bool HasCalledInit(int rank) const;
  bool JobIsRunning() const;
  bool MayReplace() const;

  const Job& job_;
  LocalRanks& ranks_;
  JobEvents& events_;
  Relay& relay_;
  std::map<int, Trainer> trainers_;
  std::vector<RankFailure> losses_;
  std::optional<RankFailure> fatal_;
  absl::Duration last_member_ended_;
  int respawned_ = 0;
  bool stopped_ = false;
  Deadline kill_replacements_;
};

}  // namespace ringmend
