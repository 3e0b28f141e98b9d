// The news that one worker has, in the order in which it learnt it.
#pragma once

#include <cstddef>
#include <map>
#include <set>
#include <tuple>
#include <vector>

#include "health/detector/probe.h"

namespace ringmend {

// A neighbour is always told a prefix of this log. So a cause reaches every worker before whatever
// it led to.
class GossipLog {
 public:
  // False if it is not new. Of a worker's loss and its leaving, only the first counts. `source`
  // is who brought it, and need not be told.
  bool Add(const Notice& notice, Identity source);

  // The notice that `worker` is lost or has left, or null. It is valid until the next Add.
  const Notice* FateOf(Identity worker) const;

  // Moves `cursor` past the notices that `reader` itself brought.
  void Skip(Identity reader, size_t& cursor) const;
  // A probe's worth of notices for `reader`, from `cursor`, which moves past them.
  std::vector<Notice> Read(Identity reader, size_t& cursor) const;
  size_t size() const { return log_.size(); }

 private:
  struct Entry {
    Notice notice;
    Identity source;
  };

  std::vector<Entry> log_;
  std::map<Identity, size_t> fates_;
  std::set<std::tuple<Notice::Kind, Identity, uint64_t>> others_;
};

}  // namespace ringmend
