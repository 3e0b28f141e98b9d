// Keeps Python interpreters that have imported what the ranks did, to become their replacements.
//
// The other end is ringmend/_standby, which decides whether a standby is like a cold start. Its
// standard input is a socket, and each message is a list of fields with NUL between them:
//
//   to it     "record" RANK             with the file of that rank's latest kImported
//             "import"                  it answers "ready"
//             "become" RANK CHANGE...   with the rank's standard input, if any; it answers
//             "accepted"
//   from it   "unfit" REASON            in place of any answer
//
// A CHANGE to its environment is NAME=VALUE, or NAME alone to remove the variable.
#pragma once

#include <sys/types.h>

#include <list>
#include <map>
#include <optional>
#include <string>

#include "cli/launch/job.h"
#include "cli/launch/job_events.h"
#include "cli/launch/rank_processes.h"
#include "cli/launch/relay.h"
#include "collectives/base/message_socket.h"

namespace ringmend {

// Nothing here waits for a standby, and nothing that happens to one fails a rank.
class Standbys {
 public:
  Standbys(const Job& job, const JobEvents& events, Relay& relay)
      : job_(job), events_(events), relay_(relay) {}

  // Reads the standbys' answers, and starts or kills some so that `respawns` could use all.
  void OnTick(int respawns, bool is_rank_joining);
  // Takes every status from waitpid. Returns true if it is the end of a standby that was offered a
  // rank and did not accept it. That rank still needs a trainer.
  bool OnChildChanged(pid_t pid, int wait_status);

  // Asks a standby to become `trainer`, and returns its pid, if there is one that is ready.
  std::optional<pid_t> Offer(int rank, const SpawnOptions& trainer);
  void Signal(int signal) const;

 private:
  struct Standby {
    explicit Standby(Fd socket) : channel(std::move(socket)) {}

    MessageSocket channel;
    ChildProcess process;  // It is `terminated` once it is of no more use.
    Environment environment;
    Fd output;  // Unread until it has a rank, whose first output is then that of the imports.
    Fd error;
    std::map<int, int> records_sent;  // By rank: the number of the latest.
    bool is_importing = false;
    bool was_ready = false;
    std::optional<int> rank;  // The one that it has been offered.
    Deadline accept_by;
  };

  absl::Status Start();
  void SendRecords(Standby& standby);
  // Returns whether it has accepted its rank, and so is no longer a standby.
  bool ReadAnswers(Standby& standby);
  void Dismiss(Standby& standby, const std::string& reason);
  void GiveUp(const std::string& reason);

  const Job& job_;
  const JobEvents& events_;
  Relay& relay_;
  std::list<Standby> standbys_;
  absl::Duration next_start_;  // A value of Uptime().
  int early_deaths_ = 0;       // How many in a row have died before they were ready.
  bool has_given_up_ = false;
};

}  // namespace ringmend
