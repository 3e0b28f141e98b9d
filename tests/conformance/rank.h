// One rank of the conformance suite. Every rank of a job runs the same cases in the same order.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <ostream>

#include "ringmend/ringmend.h"
#include "tests/conformance/array.h"

namespace ringmend::test {

Group& World();

// The call succeeded, and all members of `group` took part.
testing::AssertionResult Completed(const Group& group, const absl::StatusOr<Outcome>& outcome);

// The call failed with INVALID_ARGUMENT, and the message has `text` in it.
testing::AssertionResult Refused(const absl::Status& status, const char* text);

// How a call that has a part for each member is given those parts.
enum class Form : uint8_t {
  kJoined,
  kSeparate,
  kUneven,   // Separate, with several sizes. One of them is zero.
  kInPlace,  // Joined, and the call's single tensor is this rank's own part.
};

struct Case {
  DType dtype = DType::kFloat32;
  ReduceOp op = ReduceOp::kSum;
  int64_t count = 1000;  // Of the tensor, or of one part.
  Layout layout = Layout::kPrivate;
  Form form = Form::kJoined;
  int root = 0;  // A position among the members, which wraps around.
};
std::ostream& operator<<(std::ostream& out, const Case& c);

// Each makes one call and checks its outputs, its inputs and the memory around them.
void CheckAllReduce(Group& group, const Case& c);
void CheckEveryCollective(Group& group, const Case& c);

}  // namespace ringmend::test
