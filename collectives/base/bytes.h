// Helpers for raw memory.
#pragma once

#include <algorithm>
#include <cstddef>
#include <span>

namespace ringmend {

using Bytes = std::span<const std::byte>;
using MutableBytes = std::span<std::byte>;

inline constexpr size_t kCacheLine = 64;

// Compares in constant time, so that timing does not reveal where two secrets differ.
template <typename Range>
bool SecretsEqual(const Range& a, const Range& b) {
  if (a.size() != b.size()) return false;
  volatile int difference = 0;
  for (size_t i = 0; i < a.size(); ++i) difference = difference | (a[i] ^ b[i]);
  return difference == 0;
}

// Returns the end of the copy. GCC 12 compiles std::ranges::copy of const bytes to a byte loop.
inline std::byte* CopyBytes(Bytes from, std::byte* to) {
  return std::copy(from.begin(), from.end(), to);
}

}  // namespace ringmend
