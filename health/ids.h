// Identifiers and counters, each with a type of its own so that they cannot be mixed up.
#pragma once

#include <compare>
#include <cstdint>

namespace ringmend {

// A worker's place in the job. It never changes.
enum class Rank : int32_t {};
// Drawn at random when a worker starts, to tell it from an earlier one of the same rank.
enum class Incarnation : uint64_t {};
// Counts changes of membership.
enum class Epoch : uint64_t {};
// Counts a group's calls from 1. Zero is "none yet".
enum class Sequence : uint64_t {};
// The same on all members of a group. The whole job is zero.
enum class GroupId : uint64_t {};
inline constexpr GroupId kWorldGroup{};

// One process that has held a rank. A replacement has the same rank and a new incarnation.
struct Identity {
  Rank rank{};
  Incarnation incarnation{};

  friend auto operator<=>(const Identity&, const Identity&) = default;
};

constexpr int ToInt(Rank rank) { return static_cast<int>(rank); }
constexpr Epoch Next(Epoch epoch) { return Epoch{static_cast<uint64_t>(epoch) + 1}; }
constexpr Sequence Next(Sequence sequence) { return Sequence{static_cast<uint64_t>(sequence) + 1}; }

}  // namespace ringmend
