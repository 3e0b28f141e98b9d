// The double's bfloat16, for finite numbers.
#pragma once

#include <bit>
#include <cstdint>

namespace ringmend::gpu_double {

struct BFloat16 {
  // Rounds to nearest even.
  explicit BFloat16(double value) {
    const auto wide = std::bit_cast<uint32_t>(static_cast<float>(value));
    bits = (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  explicit operator double() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
  uint16_t bits;
};

}  // namespace ringmend::gpu_double
