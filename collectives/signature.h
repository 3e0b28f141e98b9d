// A few numbers from which every member can tell whether all made the same call.
#pragma once

#include <cstddef>
#include <cstdint>

#include "collectives/call.h"

namespace ringmend {

struct Signature {
  uint64_t digest = 0;   // Must be the same everywhere.
  uint64_t form = 0;     // Must be the same wherever it is not zero.
  uint64_t balance = 0;  // Must add up to zero over the members.
};

// Folds `value` into a hash that is the same in every process.
constexpr uint64_t Mix(uint64_t hash, uint64_t value) {
  hash = (hash ^ value) * 0x9e3779b97f4a7c15U + 0x632be59bd9b4e019U;
  hash = (hash ^ (hash >> 29)) * 0xbf58476d1ce4e5b9U;
  return hash ^ (hash >> 32);
}

Signature Sign(const Call& call, uint64_t sequence, const Members& members, size_t index);

// In gather, scatter and all_to_all no member knows all sizes. Each hashes what it gives to and
// takes from each other, and its balance is the difference of the two sums.
constexpr bool IsPairwise(Verb verb) { return verb >= Verb::kGather; }
struct Dealings {
  uint64_t gives = 0;
  uint64_t takes = 0;
};
Dealings DealingsWith(const Call& call, const Members& members, size_t index, size_t other);

// The bytes themselves. An extent is empty where nothing moves.
struct Shares {
  Extent gives;
  Extent takes;
};
Shares SharesWith(const Call& call, const Members& members, size_t index, size_t other);

}  // namespace ringmend
