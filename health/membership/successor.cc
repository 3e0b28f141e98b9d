#include "health/membership/successor.h"

#include <algorithm>
#include <set>
#include <string>

#include "absl/strings/str_cat.h"

namespace ringmend {
namespace {

using Reports = std::map<Rank, Report>;

// Whoever returned a call knew that all were prepared for it, so no report is below that call.
Sequence CutOf(const Reports& reports) {
  Sequence cut = reports.begin()->second.prepared;
  for (const auto& [rank, report] : reports) cut = std::min(cut, report.prepared);
  return cut;
}

void CarryFailure(const Reports& reports, View& next) {
  // A failure in a call that stands came too late.
  for (const auto& [rank, report] : reports) {
    if (report.settled == next.cut) next.failure.Update(report.failure);
  }
}

std::map<Rank, Departure> Absences(const View& view, const Reports& reports,
                                   const std::vector<Loss>& lost) {
  std::map<Rank, std::string> seen;
  for (const Loss& loss : lost) seen.try_emplace(loss.rank, loss.reason);
  for (const auto& [rank, report] : reports) {
    for (const Loss& loss : report.lost) seen.try_emplace(loss.rank, loss.reason);
  }
  std::map<Rank, Departure> gone;
  for (const Member& member : view.members) {
    auto report = reports.find(member.rank);
    if (report == reports.end()) {
      gone[member.rank] = {
          member, seen.try_emplace(member.rank, "it did not answer in a regroup").first->second};
    } else if (const auto& leaving = report->second.leaving) {
      gone[member.rank] = {member, *leaving, true};
    }
  }
  return gone;
}

using Pairs = std::set<std::pair<Rank, Rank>>;

// The rank in most of the pairs, or the higher of two: one bad member must not cost all its peers.
Rank Commonest(const Pairs& pairs) {
  std::map<Rank, int> counts;
  for (const auto& [low, high] : pairs) {
    ++counts[low];
    ++counts[high];
  }
  return std::ranges::max_element(
             counts, {}, [](const auto& entry) { return std::pair(entry.second, entry.first); })
      ->first;
}

// Two live members that cannot reach each other would otherwise regroup for ever.
void ApplyPairRule(const View& view, const Reports& reports, std::map<Rank, Departure>& gone,
                   View& next) {
  Pairs pairs;
  for (const auto& [rank, report] : reports) {
    for (Rank peer : report.unreachable) pairs.insert(std::minmax(rank, peer));
    for (const Loss& loss : report.lost) pairs.insert(std::minmax(rank, loss.rank));
  }
  auto stays = [&](Rank rank) { return view.Find(rank) != nullptr && !gone.contains(rank); };
  auto moot = [&](const auto& pair) {
    return pair.first == pair.second || !stays(pair.first) || !stays(pair.second);
  };
  Pairs repeated;
  for (const auto& pair : view.strained) {
    if (pairs.contains(pair) && !moot(pair)) repeated.insert(pair);
  }
  while (!repeated.empty()) {
    const Rank rank = Commonest(repeated);
    const auto [low, high] = *std::ranges::find_if(
        repeated, [&](const auto& pair) { return pair.first == rank || pair.second == rank; });
    gone[rank] = {*view.Find(rank),
                  absl::StrCat("its link with rank ", ToInt(rank == low ? high : low),
                               " failed twice running")};
    std::erase_if(repeated, moot);
  }
  std::erase_if(pairs, moot);
  next.strained.assign(pairs.begin(), pairs.end());
}

void Admit(const View& view, const Reports& reports, View& next) {
  for (const auto& [rank, report] : reports) {
    if (report.prepared != next.cut) continue;  // That sync does not stand.
    for (Member learner : report.learners) {
      if (view.Find(learner.rank) != nullptr || next.Find(learner.rank) != nullptr) continue;
      learner.since = next.epoch;
      auto place = std::ranges::lower_bound(next.members, learner.rank, {}, &Member::rank);
      next.members.insert(place, std::move(learner));
    }
  }
}

}  // namespace

View Successor(const View& view, const Reports& reports, const std::vector<Loss>& lost) {
  View next{.epoch = Next(view.epoch), .cut = CutOf(reports)};
  CarryFailure(reports, next);
  std::map<Rank, Departure> gone = Absences(view, reports, lost);
  ApplyPairRule(view, reports, gone, next);
  for (const Member& member : view.members) {
    if (!gone.contains(member.rank)) next.members.push_back(member);
  }
  for (auto& [rank, departure] : gone) next.departures.push_back(std::move(departure));
  Admit(view, reports, next);
  return next;
}

}  // namespace ringmend
