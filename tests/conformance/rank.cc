#include "tests/conformance/rank.h"

#include <cstdlib>
#include <iostream>

#include "absl/strings/match.h"
#include "collectives/types.h"

namespace ringmend::test {
namespace {

Group* world = nullptr;

}  // namespace

Group& World() { return *world; }

testing::AssertionResult Completed(const Group& group, const absl::StatusOr<Outcome>& outcome) {
  if (!outcome.ok()) return testing::AssertionFailure() << outcome.status();
  if (outcome->members == group.members()) return testing::AssertionSuccess();
  return testing::AssertionFailure()
         << "the outcome lists " << testing::PrintToString(outcome->members);
}

testing::AssertionResult Refused(const absl::Status& status, const char* text) {
  if (absl::IsInvalidArgument(status) && absl::StrContains(status.message(), text)) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "the result is " << status;
}

std::ostream& operator<<(std::ostream& out, const Case& c) {
  constexpr const char* kLayouts[] = {"private", "strided", "shared", "varied"};
  constexpr const char* kForms[] = {"joined", "separate", "uneven", "in place"};
  return out << NameOf(c.op) << " of " << NameOf(c.dtype) << "[" << c.count << "], "
             << kLayouts[static_cast<int>(c.layout)] << ", " << kForms[static_cast<int>(c.form)]
             << ", root " << c.root;
}

}  // namespace ringmend::test

int main(int argc, char** argv) {
  // A rank runs every case, though the test that started it may be a shard.
  unsetenv("GTEST_TOTAL_SHARDS");
  unsetenv("GTEST_SHARD_INDEX");
  // Once one rank has left a case early, the calls of later cases no longer match.
  GTEST_FLAG_SET(fail_fast, true);
  testing::InitGoogleTest(&argc, argv);
  absl::StatusOr<ringmend::Group> group = ringmend::Init();
  if (!group.ok()) {
    std::cerr << group.status() << '\n';
    return EXIT_FAILURE;
  }
  ringmend::test::world = &*group;
  return RUN_ALL_TESTS();
}
