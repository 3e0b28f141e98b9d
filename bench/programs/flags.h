// The flags of `ringmend bench` that bench/compare also gives to its other programs.
#pragma once

#include "cli/bench/bench.h"

namespace ringmend {

// Exits on a bad flag. Sizes are plain numbers of bytes.
BenchOptions ParseBenchFlags(int argc, char** argv);

}  // namespace ringmend
