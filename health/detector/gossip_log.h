// A log that a worker passes on to its neighbours.
#pragma once

#include <cstddef>
#include <map>
#include <set>
#include <utility>

#include "health/ids.h"

namespace ringmend {

// The owner keeps a cursor for each neighbour, which has been sent everything before it. So each
// neighbour gets the entries in the order in which this worker learnt them, and a cause reaches
// every worker before its effects. Not thread-safe.
template <typename Entry>
class GossipLog {
 public:
  // `source` is the worker that the entry came from, to which it is not sent back.
  void Append(Entry entry, Identity source) {
    log_.emplace(end_++, std::pair(std::move(entry), std::set{source}));
  }
  // The entry at `position` has also come from `source`.
  void AddSource(size_t position, Identity source) { log_.at(position).second.insert(source); }

  // Moves `cursor` to the next entry that did not come from `reader`, and says whether there is
  // one.
  bool SkipToUnsent(Identity reader, size_t& cursor) const {
    auto next = log_.lower_bound(cursor);
    while (next != log_.end() && next->second.second.contains(reader)) ++next;
    cursor = next != log_.end() ? next->first : end_;
    return next != log_.end();
  }

  // Erases the entries before `position` for which `obsolete` holds. Positions do not change.
  template <typename Predicate>
  void EraseBefore(size_t position, Predicate obsolete) {
    std::erase_if(log_, [&](const auto& entry) {
      return entry.first < position && obsolete(entry.second.first);
    });
  }

  const Entry& operator[](size_t position) const { return log_.at(position).first; }
  // The position of the next entry.
  size_t size() const { return end_; }
  size_t retained() const { return log_.size(); }

 private:
  std::map<size_t, std::pair<Entry, std::set<Identity>>> log_;
  size_t end_ = 0;
};

}  // namespace ringmend
