// How `ringmend status` finds the jobs that the same user has launched on this host.
//
// Each launcher listens on an abstract Unix socket, which leaves no file behind. Any user can list
// such sockets and connect to them, so both ends check the other's credentials.
#pragma once

#include <string>
#include <vector>

#include "collectives/base/fd.h"
#include "server/config/address.h"
#include "server/config/settings.h"

namespace ringmend {

struct JobContact {
  std::vector<std::string> addresses;  // Of the workers on this host.
  std::string program;                 // The first word of the trainer's command.
  bool token_is_drawn = false;         // By the launcher, so the user does not know it.
  SettingTexts credentials;            // The token, and absolute paths of the TLS files.
};

class StatusSocket {
 public:
  // If the socket cannot be opened, the job runs without it.
  StatusSocket(const std::string& job_id, const JobContact& contact);

  // Sends the contact to each waiting process of this user or of root. It does not block.
  void Poll();

 private:
  Fd listener_;
  std::string message_;
};

// Asks every launcher in this network namespace that belongs to this user.
std::vector<JobContact> FindLocalJobs();

// Adds the credentials of a job that this user launched on this host, unless `texts` have their
// own.
void AddCredentials(const JobContact& job, SettingTexts& texts);
// The same, if `worker` belongs to such a job and its launcher drew the token.
void AddDrawnToken(const Address& worker, SettingTexts& texts);

}  // namespace ringmend
