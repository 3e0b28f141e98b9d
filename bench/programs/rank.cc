// One rank of the jobs that bench/check watches. Each line of its input, "SECONDS SIZE...", has it
// all-reduce those sizes in turn, at least once and for that long. It reports events as JSON
// lines, stamped by the monotonic clock that all processes of a host share.
#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <iostream>
#include <iterator>
#include <sstream>
#include <string>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/types/span.h"
#include "collectives/base/errors.h"
#include "ringmend/ringmend.h"

namespace ringmend {
namespace {

double Now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

void Report(const char* event, int64_t calls = 0, const std::vector<int>& lost = {}) {
  std::cout << absl::StrFormat(R"({"event":"%s","time":%.6f,"calls":%d,"lost":[%s]})", event, Now(),
                               calls, absl::StrJoin(lost, ","))
            << '\n'
            << std::flush;
}

class Rank {
 public:
  explicit Rank(Group group) : group_(std::move(group)), members_(group_.members()) {}

  absl::Status Run(double seconds, const std::vector<size_t>& sizes) {
    const double end = Now() + seconds;
    for (int64_t calls = 0;;) {
      for (const size_t bytes : sizes) {
        RINGMEND_TRY(Reduce(std::max<size_t>(bytes / sizeof(float), 2), Now() >= end, ++calls));
      }
      if (calls == std::ssize(sizes)) Report("running");
      if (values_[0] > 0) {
        Report("finished", calls);
        return absl::OkStatus();
      }
    }
  }

 private:
  // The first element is a vote to stop, so that all ranks stop after the same call.
  absl::Status Reduce(size_t count, bool stop, int64_t call) {
    const auto input_of = [call](int rank) { return static_cast<float>(rank + call % 100); };
    values_.assign(count, input_of(group_.rank()));
    values_[0] = stop ? 1 : 0;
    const absl::StatusOr<Outcome> outcome = group_.AllReduce(values_);
    RINGMEND_TRY(outcome.status());

    if (outcome->members != members_) {
      std::vector<int> lost;
      std::ranges::set_difference(members_, outcome->members, std::back_inserter(lost));
      Report("lost", call, lost);
      members_ = outcome->members;
    }
    float sum = 0;
    for (const int rank : members_) sum += input_of(rank);
    if (std::count(values_.begin() + 1, values_.end(), sum) == std::ssize(values_) - 1) {
      return absl::OkStatus();
    }
    return absl::DataLossError(absl::StrFormat("call %d gave a wrong sum", call));
  }

  Group group_;
  Members members_;
  std::vector<float> values_;
};

int Fail(const absl::Status& status) {
  Report(absl::IsUnavailable(status) ? "lost" : "failed", 0, LostRanks(status));
  std::cerr << status.message() << '\n';
  // Stay alive. Otherwise the other ranks would detect this exit instead of the measured failure.
  for (std::string line; std::getline(std::cin, line);) continue;
  return EXIT_FAILURE;
}

int Main() {
  absl::StatusOr<Group> group = Init();
  if (!group.ok()) return Fail(group.status());
  Rank rank(*std::move(group));
  Report("joined");
  for (std::string line; std::getline(std::cin, line);) {
    std::istringstream words(line);
    double seconds = 0;
    words >> seconds;
    const std::vector<size_t> sizes(std::istream_iterator<size_t>(words), {});
    if (sizes.empty()) return Fail(absl::InvalidArgumentError("expected SECONDS SIZE..."));
    if (const absl::Status status = rank.Run(seconds, sizes); !status.ok()) return Fail(status);
  }
  return EXIT_SUCCESS;
}

}  // namespace
}  // namespace ringmend

int main() { return ringmend::Main(); }
