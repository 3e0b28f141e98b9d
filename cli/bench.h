// `ringmend bench`: times collectives over a sweep of sizes, and checks their results.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace ringmend {

struct BenchOptions {
  // all-reduce, all-gather, reduce-scatter, broadcast, reduce or all-to-all.
  std::vector<std::string> collectives = {"all-reduce"};
  std::vector<std::string> dtypes = {"float32"};
  std::string op = "sum";
  std::string device = "cpu";  // Or cuda.
  bool shared = false;         // Buffers come from Group::Empty.

  // A size is that of a rank's largest buffer. `sizes`, if it has any, replaces the sweep.
  uint64_t min_bytes = 8;
  uint64_t max_bytes = uint64_t{128} << 20;
  int step_factor = 4;
  std::vector<uint64_t> sizes;

  double seconds = 0.2;  // Spent timing each row.
  bool json = false;     // One JSON object a row, in place of the table.
};

// Why `options` make no sense, or nothing if they do. A launcher asks before it starts any rank.
std::string CheckBenchOptions(const BenchOptions& options);

// Runs one rank of the benchmark in the job that the environment describes. The first rank prints.
// Returns the exit code: 0, 1 for a failed call or a wrong result, 2 for bad options.
int RunBench(const BenchOptions& options);

}  // namespace ringmend
