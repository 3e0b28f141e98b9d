// A trainer for on-failure=continue that checks every result. It steps until one member has had
// SIGUSR1.
//
//   test_survivor [ELEMENTS OF STATE]
//
// It prints "pid N", then "in" once it is a member, and "step N: MEMBERS" for each step, and a like
// line for each subgroup. A failed call prints "failed: CODE [RANKS] MESSAGE" and exits with 1. A
// wrong result exits with 3.
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdint>
#include <iostream>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "collectives/signature.h"
#include "ringmend/ringmend.h"

namespace ringmend {
namespace {

// One for the eager protocol, and one that is large enough to be lent.
constexpr std::array<size_t, 2> kSizes = {8, 16 << 10};
// Too large for a daemon to take whole.
constexpr size_t kPagedSize = 300 << 10;

volatile std::sig_atomic_t asked_to_stop = 0;

void Print(const std::string& line) { std::cout << line + "\n" << std::flush; }

void Require(bool holds, const char* what) {
  if (holds) return;
  Print(absl::StrCat("wrong ", what));
  _exit(3);
}

template <typename T>
T Checked(absl::StatusOr<T> result) {
  if (result.ok()) return *std::move(result);
  const absl::Status& status = result.status();
  Print(absl::StrCat("failed: ", absl::StatusCodeToString(status.code()), " [",
                     absl::StrJoin(LostRanks(status), ","), "] ", status.message()));
  _exit(1);
}

// Every input depends on `history`, so a member whose past differs spoils the sum for all.
uint64_t SeedOf(int rank, uint64_t history) { return Mix(history, rank); }

// The first element counts those who want to stop.
Members Sum(Group& group, std::span<uint64_t> values, uint64_t history) {
  const uint64_t own = SeedOf(group.rank(), history);
  for (size_t i = 0; i < values.size(); ++i) values[i] = own * i;
  values[0] = asked_to_stop;
  Members members = Checked(group.AllReduce(values)).members;
  uint64_t sum = 0;
  for (const int rank : members) sum += SeedOf(rank, history);
  for (size_t i = 1; i < values.size(); ++i) Require(values[i] == sum * i, "sum");
  Require(members == group.members(), "members");
  return members;
}

// Its layout depends on the members, so a loss fails it once.
void GatherRanks(Group& group) {
  const std::vector<int> own = {group.rank()};
  for (;;) {
    const Members before = group.members();
    std::vector<int> ranks(before.size());
    absl::StatusOr<Outcome> outcome = group.AllGather(ranks, own);
    if (absl::IsUnavailable(outcome.status()) && group.members() != before) continue;
    return Require(std::ranges::equal(ranks, Checked(std::move(outcome)).members), "gather");
  }
}

// Two subgroups that overlap, and a third that aborts. Each leaves out every third rank.
class Subgroups {
 public:
  // They are made again whenever the last sync has admitted anyone.
  void Update(Group& job, bool is_new) {
    std::vector<int> any_new = {is_new ? 1 : 0};
    Checked(job.AllReduce(any_new));
    if (any_new[0] == 0) return;
    groups_.clear();
    for (int which = 0; which < 3; ++which) {
      std::vector<int> ranks;
      std::ranges::copy_if(job.members(), std::back_inserter(ranks),
                           [&](int rank) { return rank % 3 != which; });
      if (job.rank() % 3 != which)
        groups_.emplace(which, Checked(job.Subgroup(ranks, {which < 2})));
    }
  }

  // The calls of all of them run at once.
  void Sum(uint64_t step, uint64_t history) {
    std::map<int, std::vector<uint64_t>> values;
    std::map<int, Work> pending;
    for (auto& [which, group] : groups_) {
      values[which].assign(kSizes[(step + which) % 2], SeedOf(group.rank(), history));
      pending.emplace(which, group.AllReduceAsync(values[which]));
    }
    for (auto& [which, work] : pending) {
      const absl::StatusOr<Outcome> outcome = work.Wait();
      if (which == 2 && absl::IsUnavailable(outcome.status())) continue;
      const Members members = Checked(outcome).members;
      uint64_t sum = 0;
      for (const int rank : members) sum += SeedOf(rank, history);
      Require(std::ranges::count(values[which], sum) == std::ssize(values[which]), "subgroup sum");
      // In brackets, so that a test that waits for the job's members never takes these for them.
      Print(absl::StrCat("step ", step, " of subgroup ", which, ": [", absl::StrJoin(members, ","),
                         "]"));
    }
  }

 private:
  std::map<int, Group> groups_;
};

// Each member sends to the next. A transfer may fail only for the loss of its own peer.
void PassOn(Group& group, uint64_t history) {
  const Members members = group.members();
  if (members.size() == 1) return;
  const int next = members[(group.index() + 1) % members.size()];
  const int previous = members[(group.index() + members.size() - 1) % members.size()];
  const std::vector<uint64_t> sent(kSizes[1], SeedOf(group.rank(), history));
  std::vector<uint64_t> received(sent.size());
  const Work send = group.SendAsync(sent, next);
  const auto succeeded = [](const absl::StatusOr<Outcome>& outcome, int peer) {
    if (absl::IsUnavailable(outcome.status()) && LostRanks(outcome.status()) == std::vector{peer})
      return false;
    Checked(outcome);
    return true;
  };
  if (succeeded(group.Recv(received, previous), previous)) {
    Require(std::ranges::count(received, SeedOf(previous, history)) == std::ssize(received),
            "message");
  }
  succeeded(send.Wait(), next);
}

int Main(size_t state_size) {
  std::signal(SIGUSR1, [](int) { asked_to_stop = 1; });
  Print(absl::StrCat("pid ", getpid()));
  Group group = Checked(Init());
  const Buffer shared = Checked(group.Empty({kSizes[1]}, DType::kUInt64));
  std::vector<uint64_t> own(kPagedSize);
  std::array<uint64_t, 2> progress{};
  auto& [step, history] = progress;
  std::vector<uint64_t> state(state_size);
  Subgroups subgroups;
  for (bool first = true, stop = false; !stop; first = false, ++step) {
    state[step % state_size] = history;
    state.back() = step;
    Checked(group.Sync({Tensor(progress.data(), DType::kUInt64, {2}),
                        Tensor(state.data(), DType::kUInt64, {std::ssize(state)})}));
    if (first) {
      Require(state.back() == step, "state");
      Print("in");
    }
    subgroups.Update(group, first);
    subgroups.Sum(step, history);
    if (step % 4 == 2) PassOn(group, history);
    const size_t size = step % 64 == 63 ? kPagedSize : kSizes[step % 2];
    const std::span values(step % 4 == 1 ? static_cast<uint64_t*>(shared.data()) : own.data(),
                           size);
    const Members members = Sum(group, values, history + state[Mix(step, 0) % state_size]);
    Print(absl::StrCat("step ", step, ": ", absl::StrJoin(members, ",")));
    for (const int rank : members) history = Mix(history, rank);
    stop = values[0] != 0;
    if (step % 3 == 0) GatherRanks(group);
    if (step % 4 == 0) absl::SleepFor(absl::Milliseconds(2));
  }
  return 0;
}

}  // namespace
}  // namespace ringmend

int main(int argc, char** argv) { return ringmend::Main(argc > 1 ? std::stoul(argv[1]) : 1000); }
