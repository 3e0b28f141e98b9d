// Kills and freezes at random moments, with replacements. RINGMEND_CHAOS=SEED,KILLS,FREEZES sets
// the length of each case.
#include <cstdlib>
#include <iostream>
#include <map>
#include <random>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "tests/continue/survivors.h"

namespace ringmend::test {
namespace {

constexpr int kRanks = 5;
// Large enough for a kill to fall within its transfer.
const Command kState = {"400000"};

class Chaos : public testing::TestWithParam<const char*> {
 protected:
  int Below(int bound) { return static_cast<int>(random_() % bound); }
  void Pause(int longest_micros) { absl::SleepFor(absl::Microseconds(Below(longest_micros))); }

  // The lowest rank coordinates, so it gets more than its share.
  int Victim() { return Below(4) == 0 ? 0 : Below(kRanks); }
  Process& ProcessOf(int rank) { return Below(2) == 0 ? job_.worker(rank) : job_.trainer(rank); }

  void Kill(int rank) {
    ASSERT_TRUE(job_.trainer(rank).Running()) << "rank " << rank << " ended by itself";
    ProcessOf(rank).Kill();
    ++kills_;
  }

  // A trainer whose daemon is killed ends too. What it returned until then counts as well.
  void Replace(int rank) {
    ASSERT_TRUE(
        job_.trainer(rank).Wait(job_.HasDaemon(rank) ? absl::Milliseconds(20) : kPatience) ||
        job_.HasDaemon(rank));
    job_.trainer(rank).Kill();
    Audit(rank);
    StartSurvivor(job_, rank, kState);
  }

  // Two of five at most are out at a time, so there is always a quorum.
  void KillSome() {
    const int first = Victim();
    const int second = Victim();
    const int kind = Below(3);
    Kill(first);
    if (kind == 0 && second != first) {  // During the view change.
      Pause(4000);
      Kill(second);
      Replace(second);
    }
    Replace(first);
    if (kind == 1) {  // The replacement or a possible donor, about when the state moves.
      const int victim = Below(2) == 0 ? first : second;
      Pause(static_cast<int>(absl::ToInt64Microseconds(time_to_join_)) + 1);
      Kill(victim);
      Replace(victim);
    }
  }

  void FreezeOne() {
    const int rank = Victim();
    Process& witness = job_.worker((rank + 1) % kRanks);
    const size_t before = witness.Output().size();
    Process& frozen = ProcessOf(rank);
    frozen.Freeze();
    ASSERT_TRUE(Eventually([&] {
      return witness.Output().find(absl::StrCat("without rank ", rank), before) !=
             std::string::npos;
    }));
    frozen.Thaw();
    ASSERT_TRUE(job_.trainer(rank).Exits(1));
    Replace(rank);
  }

  void Audit(int rank) {
    const std::string output = job_.trainer(rank).Output();
    ASSERT_FALSE(absl::StrContains(output, "wrong ")) << "rank " << rank << ":\n" << output;
    for (const absl::string_view line : absl::StrSplit(output, '\n')) {
      if (!absl::StartsWith(line, "step ")) continue;
      const std::pair<std::string, std::string> words = absl::StrSplit(line, ": ");
      ASSERT_EQ(members_.insert(words).first->second, words.second) << words.first;
    }
  }

  Cluster job_{
      {.ranks = kRanks, .hosting = Hosting::kMixed, .settings = Continuing(OverLink(GetParam()))}};
  std::mt19937 random_;
  int kills_ = 0;
  absl::Duration time_to_join_;
  std::map<std::string, std::string> members_;  // By step, from whoever printed it first.
};

TEST_P(Chaos, SurvivorsAndReplacementsAgreeOnEveryResult) {
  const char* text = std::getenv("RINGMEND_CHAOS");
  const std::vector<std::string> plan = absl::StrSplit(text != nullptr ? text : "1,20,1", ',');
  ASSERT_EQ(plan.size(), 3) << "RINGMEND_CHAOS must be SEED,KILLS,FREEZES";
  random_.seed(std::stoi(plan[0]));
  const int kills = std::stoi(plan[1]);
  const int freezes = std::stoi(plan[2]);
  SCOPED_TRACE("seed " + plan[0]);

  ASSERT_TRUE(StartSurvivors(job_, kState));
  for (int frozen = 0; kills_ < kills || frozen < freezes;) {
    Pause(10000);
    if (frozen < freezes && frozen * kills <= kills_ * freezes) {
      FreezeOne();
      ++frozen;
    } else {
      KillSome();
    }
    ASSERT_FALSE(HasFailure());
    const absl::Time start = absl::Now();
    ASSERT_TRUE(job_.AllPrint("\nin\n"));
    time_to_join_ = absl::Now() - start;
  }
  job_.trainer(0).Signal(SIGUSR1);
  ASSERT_TRUE(job_.Finishes());
  for (int rank = 0; rank < kRanks; ++rank) Audit(rank);
  std::cout << kills_ << " kills and " << freezes << " freezes in " << members_.size()
            << " steps\n";
}

INSTANTIATE_TEST_SUITE_P(Links, Chaos, testing::Values("shm", "tcp", "tcp_tls", "grpc"),
                         [](const auto& info) { return std::string(info.param); });

}  // namespace
}  // namespace ringmend::test
