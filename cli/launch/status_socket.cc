#include "cli/launch/status_socket.h"

#include <sys/socket.h>

#include <fstream>
#include <list>
#include <set>

#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "collectives/base/message_socket.h"
#include "collectives/base/socket.h"

namespace ringmend {
namespace {

constexpr char kNamePrefix[] = "@ringmend-status-";
constexpr absl::Duration kAnswerTimeout = absl::Seconds(5);
constexpr absl::Duration kPollInterval = absl::Milliseconds(10);

// A message is a list of fields with NUL between them: the addresses, the program, whether the
// token was drawn, and then the name and value of each credential.
constexpr absl::string_view kSeparator("\0", 1);
constexpr size_t kFixedFields = 3;

std::string Encode(const JobContact& contact) {
  std::vector<std::string> fields = {absl::StrJoin(contact.addresses, ","), contact.program,
                                     contact.token_is_drawn ? "1" : "0"};
  for (const auto& [name, value] : contact.credentials) fields.insert(fields.end(), {name, value});
  return absl::StrJoin(fields, kSeparator);
}

std::optional<JobContact> Decode(absl::string_view message) {
  const std::vector<std::string> fields = absl::StrSplit(message, kSeparator);
  if (fields.size() < kFixedFields) return std::nullopt;
  JobContact contact = {absl::StrSplit(fields[0], ','), fields[1], fields[2] == "1"};
  for (size_t i = kFixedFields; i + 1 < fields.size(); i += 2) {
    contact.credentials[fields[i]] = fields[i + 1];
  }
  return contact;
}

std::set<std::string> SocketNames() {
  std::set<std::string> names;
  std::ifstream table("/proc/net/unix");
  for (std::string line; std::getline(table, line);) {
    const std::string name = line.substr(line.rfind(' ') + 1);
    if (name.starts_with(kNamePrefix)) names.insert(name);
  }
  return names;
}

}  // namespace

StatusSocket::StatusSocket(const std::string& job_id, const JobContact& contact)
    : listener_(ListenUnix(kNamePrefix + job_id).value_or(Fd())), message_(Encode(contact)) {}

void StatusSocket::Poll() {
  while (Fd socket{accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC)}) {
    MessageSocket connection(std::move(socket));
    if (connection.TrustedPeer()) connection.TrySend(message_);
  }
}

std::vector<JobContact> FindLocalJobs() {
  std::list<MessageSocket> connections;
  for (const std::string& name : SocketNames()) {
    absl::StatusOr<Fd> socket = ConnectUnix(name);
    if (socket.ok() && !connections.emplace_back(*std::move(socket)).TrustedPeer()) {
      connections.pop_back();
    }
  }
  std::vector<JobContact> jobs;
  for (const absl::Duration end = Uptime() + kAnswerTimeout; !connections.empty() && Uptime() < end;
       absl::SleepFor(kPollInterval)) {
    connections.remove_if([&](MessageSocket& connection) {
      const absl::StatusOr<std::optional<absl::string_view>> message = connection.Poll();
      if (!message.ok() || !*message) return !message.ok();
      if (std::optional<JobContact> job = Decode(**message)) jobs.push_back(*std::move(job));
      return true;
    });
  }
  return jobs;
}

void AddCredentials(const JobContact& job, SettingTexts& texts) {
  for (const auto& [name, value] : job.credentials) {
    if (name != "token" || !texts.contains("token-file")) texts.emplace(name, value);
  }
}

void AddDrawnToken(const Address& worker, SettingTexts& texts) {
  // A token that a launcher drew is known only to it, and such a job is always on loopback.
  if (!IsLoopback(worker.host) || texts.contains("token") || texts.contains("token-file")) return;
  for (const JobContact& job : FindLocalJobs()) {
    if (job.token_is_drawn && std::ranges::count(job.addresses, worker.ToString()) > 0)
      AddCredentials(job, texts);
  }
}

}  // namespace ringmend
