// An append-only log that a worker passes on to its neighbours.
#pragma once

#include <cstddef>
#include <utility>
#include <vector>

#include "health/ids.h"

namespace ringmend {

// The owner keeps a cursor for each neighbour, which has been sent everything before it. So each
// neighbour gets the entries in the order in which this worker learnt them, and a cause reaches
// every worker before its effects. Not thread-safe.
template <typename Entry>
class GossipLog {
 public:
  // `source` is the worker that the entry came from, to which it is not sent back.
  void Append(Entry entry, Identity source) { log_.emplace_back(std::move(entry), source); }

  // Moves `cursor` past the entries that came from `reader`, and says whether any others are left.
  bool SkipToUnsent(Identity reader, size_t& cursor) const {
    while (cursor < log_.size() && log_[cursor].second == reader) ++cursor;
    return cursor < log_.size();
  }

  const Entry& operator[](size_t position) const { return log_[position].first; }
  size_t size() const { return log_.size(); }

 private:
  std::vector<std::pair<Entry, Identity>> log_;
};

}  // namespace ringmend
