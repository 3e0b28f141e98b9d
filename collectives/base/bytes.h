// Views of raw memory.
#pragma once

#include <cstddef>
#include <span>

namespace ringmend {

using Bytes = std::span<const std::byte>;
using MutableBytes = std::span<std::byte>;

}  // namespace ringmend
