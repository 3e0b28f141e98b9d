#include "cli/launch/job_events.h"

#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"

namespace ringmend {
namespace {

constexpr absl::string_view kLogMark = "ringmend";
constexpr absl::string_view kAwaits = "waiting for rank";
constexpr absl::Duration kApart = absl::Milliseconds(500);

// The ranks in "PHRASE 2" or "PHRASEs 2, 3".
std::vector<int> RanksAfter(absl::string_view phrase, absl::string_view line) {
  std::vector<int> ranks;
  const size_t start = line.find(phrase);
  if (start == absl::string_view::npos) return ranks;
  line = absl::StripPrefix(line.substr(start + phrase.size()), "s");
  for (const absl::string_view word :
       absl::StrSplit(line, absl::ByAnyChar(" ,:"), absl::SkipEmpty())) {
    int rank = 0;
    if (!absl::SimpleAtoi(word, &rank) || rank < 0) break;
    ranks.push_back(rank);
  }
  return ranks;
}

std::vector<int> Blamed(absl::string_view line) {
  if (absl::StrContains(line, " has finished")) return RanksAfter("]: rank", line);
  return RanksAfter(absl::StrContains(line, "timed out after") ? kAwaits : "lost rank", line);
}

}  // namespace

void JobEvents::Hear(absl::string_view text) {
  if (!absl::StrContains(text, kLogMark)) return;
  absl::MutexLock lock(&mutex_);
  const absl::Time now = absl::Now();
  for (absl::string_view line : absl::StrSplit(text, '\n')) {
    // A progress bar may stand before it.
    const size_t start = line.find(kLogMark);
    if (start == absl::string_view::npos) continue;
    line.remove_prefix(start);
    for (const int rank : Blamed(line)) {
      culprit_ = culprit_.value_or(rank);
      blamed_[rank] = now;
    }
    for (const int epoch : RanksAfter("]: epoch", line)) {
      for (const int rank : RanksAfter("going on without rank", line))
        changes_[rank][epoch] = false;
      for (const int rank : RanksAfter("going on with a new rank", line))
        changes_[rank][epoch] = true;
    }
    for (const int rank : RanksAfter(kAwaits, line)) {
      Mentions& mentions = awaited_[rank];
      if (now > mentions.latest + kApart) mentions = {.latest = now, .previous = mentions.latest};
    }
  }
}

std::optional<int> JobEvents::culprit() const {
  absl::MutexLock lock(&mutex_);
  return culprit_;
}

bool JobEvents::BlamedSince(int rank, absl::Time moment) const {
  absl::MutexLock lock(&mutex_);
  const auto found = blamed_.find(rank);
  return found != blamed_.end() && found->second > moment;
}

JobEvents::Standing JobEvents::StandingOf(int rank) const {
  absl::MutexLock lock(&mutex_);
  Standing standing;
  if (const auto found = changes_.find(rank); found != changes_.end()) {
    for (const auto& [epoch, came_in] : found->second) {
      standing = {!came_in, standing.admissions + (came_in ? 1 : 0)};
    }
  }
  return standing;
}

bool JobEvents::AwaitedSince(int rank, absl::Time moment) const {
  absl::MutexLock lock(&mutex_);
  const auto found = awaited_.find(rank);
  return found != awaited_.end() && found->second.previous > moment;
}

}  // namespace ringmend
