// What the C interface's handles hold, and the checks that all its functions share.
#pragma once

#include <algorithm>
#include <cstring>
#include <exception>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "client/include/ringmend.h"
#include "collectives/base/errors.h"
#include "collectives/base/resources.h"
#include "ringmend/ringmend.h"

// NOLINTBEGIN(readability-identifier-naming)
struct ringmendStatus {
  ringmendResult_t code = ringmendSuccess;
  std::string message;
  std::vector<int> ranks;
};

struct ringmendMembers {
  ringmend::Members members;
};

struct ringmendGroup {
  ringmend::Group group;
};

struct ringmendWork {
  ringmend::Work work;
};
// NOLINTEND(readability-identifier-naming)

namespace ringmend::c {

// Null if `status` is OK. Without the memory for a new handle, a static one says so.
ringmendStatus_t NewStatus(const absl::Status& status) noexcept;

// Runs the body of a function of the interface, which returns an absl::Status. No exception leaves.
template <typename Body>
ringmendStatus_t Guarded(Body body) {
  try {
    return NewStatus(CatchExhaustion(body));
  } catch (const std::bad_alloc&) {
    return NewStatus(absl::Status(absl::StatusCode::kResourceExhausted, ""));  // Does not allocate.
  } catch (const std::exception& error) {
    return NewStatus(absl::InternalError(error.what()));
  }
}

template <typename Pointer>
absl::Status Require(Pointer pointer, const char* name) {
  if (pointer != nullptr) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(name, " is a null pointer"));
}

// Like Require, for where a new handle goes. That is null until the function succeeds.
template <typename Handle>
absl::Status RequireAndClear(Handle** place, const char* name) {
  if (place != nullptr) *place = nullptr;
  return Require(place, name);
}

// Reads a struct of options of any version. Fields that the caller's version lacks are zero. Those
// that this version lacks must be zero, since they would otherwise be ignored.
template <typename Struct>
absl::StatusOr<Struct> ReadOptions(const Struct* given) {
  constexpr size_t kLargest = 4096;
  Struct options{};
  if (given == nullptr) return options;
  if (given->size < sizeof given->size || given->size > kLargest || given->size % 8 != 0) {
    return absl::InvalidArgumentError(absl::StrCat("the options have a size of ", given->size,
                                                   ": start them from their initializer"));
  }
  const auto* bytes = reinterpret_cast<const char*>(given);
  const size_t known = std::min(given->size, sizeof options);
  if (std::any_of(bytes + known, bytes + given->size, [](char byte) { return byte != 0; })) {
    return absl::InvalidArgumentError("the options set a field that Ringmend " RINGMEND_VERSION
                                      " does not have");
  }
  std::memcpy(&options, given, known);
  return options;
}

// Gives the members of `outcome` to the caller, unless `members` is null, or returns its error.
absl::Status Deliver(const absl::StatusOr<Outcome>& outcome, ringmendMembers_t* members);

absl::StatusOr<DType> DTypeFrom(DLDataType type);
absl::StatusOr<Shape> ShapeFrom(const int64_t* extents, int ndim);

}  // namespace ringmend::c
