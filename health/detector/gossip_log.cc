#include "health/detector/gossip_log.h"

namespace ringmend {
namespace {

constexpr size_t kMostNoticesInProbe = 256;
constexpr size_t kMostBytesInProbe = size_t{256} << 10;

}  // namespace

bool GossipLog::Add(const Notice& notice, Identity source) {
  const bool is_fate = notice.kind == Notice::Kind::kLost || notice.kind == Notice::Kind::kLeft;
  const bool added = is_fate ? fates_.emplace(notice.subject, log_.size()).second
                             : others_.emplace(notice.kind, notice.subject, notice.number).second;
  if (added) log_.push_back({notice, source});
  return added;
}

const Notice* GossipLog::FateOf(Identity worker) const {
  const auto found = fates_.find(worker);
  return found == fates_.end() ? nullptr : &log_[found->second].notice;
}

void GossipLog::Skip(Identity reader, size_t& cursor) const {
  while (cursor < log_.size() && log_[cursor].source == reader) ++cursor;
}

std::vector<Notice> GossipLog::Read(Identity reader, size_t& cursor) const {
  std::vector<Notice> notices;
  size_t bytes = 0;
  Skip(reader, cursor);
  while (cursor < log_.size() && notices.size() < kMostNoticesInProbe &&
         bytes < kMostBytesInProbe) {
    notices.push_back(log_[cursor++].notice);
    bytes += notices.back().body.size();
    Skip(reader, cursor);
  }
  return notices;
}

}  // namespace ringmend
