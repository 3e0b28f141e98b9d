// The formats in which an all-reduce can send floats between hosts.
#pragma once

#include <cstdint>

namespace ringmend {

// The integer formats have one scale for each block of 128 (kInt8) or 64 (kInt4) elements.
enum class Compression : uint8_t { kNone, kBFloat16, kInt8, kInt4 };

}  // namespace ringmend
