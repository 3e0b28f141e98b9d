#include "collectives/base/job_event.h"

#include <cstdlib>
#include <cstring>

#include "collectives/base/errors.h"
#include "collectives/base/message_socket.h"
#include "collectives/base/socket.h"

namespace ringmend {

// A message is an array of int64: the kind, the epoch, the time in nanoseconds, and the ranks.
constexpr size_t kHeaderWords = 3;

// Each event has a connection of its own, so a worker holds nothing that a fork could inherit.
void SendJobEvent(const JobEvent& event) {
  const char* name = std::getenv(kLauncherVariable);
  if (name == nullptr) return;
  absl::StatusOr<Fd> connection = ConnectUnix(name);
  if (!connection.ok()) return;
  std::vector<int64_t> words = {static_cast<int64_t>(event.kind), static_cast<int64_t>(event.epoch),
                                absl::ToInt64Nanoseconds(Uptime())};
  words.insert(words.end(), event.ranks.begin(), event.ranks.end());
  MessageSocket(*std::move(connection))
      .TrySend({reinterpret_cast<const char*>(words.data()), words.size() * sizeof(int64_t)});
}

void SendBlame(const absl::Status& cause) {
  if (absl::IsUnavailable(cause) || absl::IsDeadlineExceeded(cause)) {
    SendJobEvent({JobEvent::Kind::kBlamed, LostRanks(cause)});
  }
}

std::optional<JobEvent> DecodeJobEvent(absl::string_view message) {
  std::vector<int64_t> words(message.size() / sizeof(int64_t));
  if (words.size() < kHeaderWords) return std::nullopt;
  std::memcpy(words.data(), message.data(), words.size() * sizeof(int64_t));
  return JobEvent{.kind = static_cast<JobEvent::Kind>(words[0]),
                  .ranks = {words.begin() + kHeaderWords, words.end()},
                  .epoch = static_cast<uint64_t>(words[1]),
                  .time = absl::Nanoseconds(words[2])};
}

}  // namespace ringmend
