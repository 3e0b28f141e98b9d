// Hands GCC's coverage callbacks to libFuzzer, so that fuzzing needs no second compiler.
#include <cstdint>

// NOLINTBEGIN(readability-identifier-naming): the compiler and the linker choose these names.
extern "C" {

__attribute__((section("__libfuzzer_extra_counters"))) uint8_t edges[1 << 16];

void __wrap___sanitizer_cov_trace_pc() {
  thread_local uint16_t previous = 0;
  const auto place = reinterpret_cast<uintptr_t>(__builtin_return_address(0));
  const auto block = static_cast<uint16_t>((place * 0x9e3779b97f4a7c15) >> 48);
  ++edges[block ^ previous];
  previous = block >> 1;
}

// libFuzzer has no use for comparisons of floats.
void __sanitizer_cov_trace_cmpf(float /*a*/, float /*b*/) {}
void __sanitizer_cov_trace_cmpd(double /*a*/, double /*b*/) {}
}
// NOLINTEND(readability-identifier-naming)
