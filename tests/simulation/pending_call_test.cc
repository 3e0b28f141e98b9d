// Paths of PendingCall that the simulator's faults do not reach.
#include "health/membership/pending_call.h"

#include <gtest/gtest.h>

namespace ringmend {
namespace {

using Action = PendingCall::Action;

TEST(PendingCall, LeavesTheJobIfItsInputCannotBeRestored) {
  const Member self{Rank{0}, Incarnation{1}, Epoch{1}};
  Membership membership(self, std::make_shared<const View>(View{Epoch{1}, {self}}), 4);
  PendingCall call({.overwrites_input = true}, Epoch{1});
  const absl::Status ok;
  const absl::Status gone = absl::CancelledError("its trainer was lost");
  ASSERT_EQ(call.Next(membership, ok), Action::kSaveInput);
  ASSERT_EQ(call.Next(membership, ok), Action::kExchange);
  ASSERT_EQ(call.Next(membership, absl::DeadlineExceededError("late")), Action::kCloseLinks);
  ASSERT_EQ(call.Next(membership, ok), Action::kRestoreInput);
  EXPECT_EQ(call.Next(membership, gone), Action::kLeave);
  EXPECT_EQ(call.Next(membership, ok), Action::kLeftJob);
  EXPECT_TRUE(call.restore_failed());
  EXPECT_EQ(call.error(), gone);
}

}  // namespace
}  // namespace ringmend
