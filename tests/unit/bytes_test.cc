#include "collectives/base/bytes.h"

#include <algorithm>
#include <vector>

#include "gtest/gtest.h"

namespace ringmend {
namespace {

TEST(CopyBytes, CopiesExactlyTheRangeAtEveryDistanceWithinAPage) {
  constexpr size_t kHalf = size_t{4} * 4096;
  for (size_t distance = 0; distance <= 33; ++distance) {
    for (const size_t size : {0, 1, 2048, 2049, 4096, 10001}) {
      std::vector<std::byte> memory(2 * kHalf);
      for (size_t i = 0; i < kHalf; ++i) memory[i] = static_cast<std::byte>(1 + i % 251);
      std::vector<std::byte> expected = memory;
      std::copy_n(memory.data(), size, &expected[kHalf + distance]);

      std::byte* const to = &memory[kHalf + distance];
      EXPECT_EQ(CopyBytes({memory.data(), size}, to), to + size);
      ASSERT_TRUE(memory == expected) << size << " bytes at a distance of " << distance;
    }
  }
}

}  // namespace
}  // namespace ringmend
