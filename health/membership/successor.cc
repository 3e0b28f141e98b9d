#include "health/membership/successor.h"

#include <set>

#include "absl/strings/str_cat.h"
#include "collectives/base/errors.h"

namespace ringmend {
namespace {

using Reports = std::map<Rank, Report>;

// Whoever returned a call knew that all were prepared for it, so no report is below that call.
Sequence CutOf(const Reports& reports) {
  Sequence cut = reports.begin()->second.prepared;
  for (const auto& [rank, report] : reports) cut = std::min(cut, report.prepared);
  return cut;
}

void ApplyFailures(const View& view, const Reports& reports, std::map<Rank, Departure>& departures,
                   View& next) {
  bool evicted = false;
  for (const auto& [rank, report] : reports) {
    // A failure is ignored if the cut commits the call in which it happened.
    if (report.settled != next.cut) continue;
    if (!report.evicts_late) {
      next.failure.Update(report.failure);
      continue;
    }
    for (const int late : LostRanks(report.failure)) {
      const Member* member = view.Find(Rank{late});
      if (member == nullptr) continue;
      evicted = true;
      departures.try_emplace(member->rank,
                             Departure{*member, absl::StrCat("it was late: rank ", ToInt(rank), " ",
                                                             report.failure.message())});
    }
  }
  // A member whose timeout named no one was waiting for the same ranks.
  if (evicted && absl::IsDeadlineExceeded(next.failure)) next.failure = absl::OkStatus();
}

std::map<Rank, Departure> Departures(const View& view, const Reports& reports,
                                     const std::vector<Loss>& lost) {
  std::map<Rank, std::string> seen;
  for (const Loss& loss : lost) seen.try_emplace(loss.rank, loss.reason);
  for (const auto& [rank, report] : reports) {
    for (const Loss& loss : report.lost) seen.try_emplace(loss.rank, loss.reason);
  }
  std::map<Rank, Departure> departures;
  for (const Member& member : view.members) {
    auto report = reports.find(member.rank);
    if (report == reports.end()) {
      departures[member.rank] = {
          member,
          seen.try_emplace(member.rank, "it did not answer in a view change").first->second};
    } else if (const auto& leaving = report->second.leaving) {
      departures[member.rank] = {member, leaving->reason, leaving->exit};
    }
  }
  return departures;
}

using Pairs = std::set<std::pair<Rank, Rank>>;

// The rank that is in most of the pairs, with ties going to the higher. Evicting it keeps one
// member with a bad network from getting each of its peers evicted.
Rank MostFrequentRank(const Pairs& pairs) {
  std::map<Rank, int> counts;
  for (const auto& [low, high] : pairs) {
    ++counts[low];
    ++counts[high];
  }
  return std::ranges::max_element(
             counts, {}, [](const auto& entry) { return std::pair(entry.second, entry.first); })
      ->first;
}

// Evicts one of two live members whose link has failed in two epochs running. Otherwise they would
// cause one view change after another.
void ApplyPairRule(const View& view, const Reports& reports, std::map<Rank, Departure>& departures,
                   View& next) {
  Pairs pairs;
  for (const auto& [rank, report] : reports) {
    for (Rank peer : report.unreachable) pairs.insert(std::minmax(rank, peer));
    for (const Loss& loss : report.lost) pairs.insert(std::minmax(rank, loss.rank));
  }
  auto stays = [&](Rank rank) { return view.Find(rank) != nullptr && !departures.contains(rank); };
  auto irrelevant = [&](const auto& pair) {
    return pair.first == pair.second || !stays(pair.first) || !stays(pair.second);
  };
  Pairs repeated;
  for (const auto& pair : view.unreachable_pairs) {
    if (pairs.contains(pair) && !irrelevant(pair)) repeated.insert(pair);
  }
  while (!repeated.empty()) {
    const Rank rank = MostFrequentRank(repeated);
    const auto [low, high] = *std::ranges::find_if(
        repeated, [&](const auto& pair) { return pair.first == rank || pair.second == rank; });
    departures[rank] = {*view.Find(rank),
                        absl::StrCat("its link with rank ", ToInt(rank == low ? high : low),
                                     " failed twice running")};
    std::erase_if(repeated, irrelevant);
  }
  std::erase_if(pairs, irrelevant);
  next.unreachable_pairs.assign(pairs.begin(), pairs.end());
}

void AdmitLearners(const View& view, const Reports& reports, View& next) {
  for (const auto& [rank, report] : reports) {
    if (report.prepared != next.cut) continue;  // The cut does not commit that sync.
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
  std::map<Rank, Departure> departures = Departures(view, reports, lost);
  ApplyFailures(view, reports, departures, next);
  ApplyPairRule(view, reports, departures, next);
  for (const Member& member : view.members) {
    if (!departures.contains(member.rank)) next.members.push_back(member);
  }
  for (auto& [rank, departure] : departures) next.departures.push_back(std::move(departure));
  AdmitLearners(view, reports, next);
  return next;
}

}  // namespace ringmend
