// The short job of exhaustion_test.cc. It catches no exception, and takes no memory, thread or
// descriptor except through the library. A failed call prints "failed: MESSAGE" and exits with 1,
// and a wrong sum exits with 3.
#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>

#include "ringmend/ringmend.h"

namespace ringmend {
namespace {

constexpr int kWrongResult = 3;

int Report(const absl::Status& status) {
  std::fprintf(stderr, "failed: %.*s\n", static_cast<int>(status.message().size()),
               status.message().data());
  return EXIT_FAILURE;
}

int Main() {
  absl::StatusOr<Group> group = Init();
  if (!group.ok()) return Report(group.status());
  for (const bool blocking : {true, false}) {
    std::array<int32_t, 16> values{};
    values.fill(group->rank() + 1);
    const Tensor tensor(values.data(), DType::kInt32, {values.size()});
    const absl::StatusOr<Outcome> outcome =
        blocking ? group->AllReduce(tensor) : group->AllReduceAsync(tensor).Wait();
    if (!outcome.ok()) return Report(outcome.status());
    int32_t sum = 0;
    for (const int member : outcome->members) sum += member + 1;
    if (std::ranges::count(values, sum) != std::ssize(values)) return kWrongResult;
  }
  return EXIT_SUCCESS;
}

}  // namespace
}  // namespace ringmend

int main() { return ringmend::Main(); }
