#include "health/detector/neighbours.h"

#include <bit>

namespace ringmend {

std::set<size_t> NeighboursOf(size_t own, size_t size, const std::function<bool(size_t)>& present) {
  std::set<size_t> neighbours;
  for (const bool forwards : {true, false}) {
    bool has_nearest = false;
    size_t step = 1;
    while (step < size) {
      const size_t other = (forwards ? own + step : own + size - step) % size;
      if (present(other)) {
        neighbours.insert(other);
        has_nearest = true;
      }
      step = has_nearest ? std::bit_ceil(step + 1) : step + 1;
    }
  }
  return neighbours;
}

}  // namespace ringmend
