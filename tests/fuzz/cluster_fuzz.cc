// Cluster descriptions. Whatever is accepted must be within the limits, and a valid list of peers.
#include <string>
#include <vector>

#include "absl/strings/str_join.h"
#include "server/bootstrap/cluster_formats.h"
#include "server/config/settings.h"
#include "tests/fuzz/fuzz.h"

namespace ringmend::test {
namespace {

void RequireUsable(const std::vector<std::string>& peers) {
  const auto settings = ParseSettings({{"rank", "0"}, {"peers", absl::StrJoin(peers, ",")}});
  Require(settings.ok() && settings->peers.size() == peers.size());
}

void Fuzz(absl::string_view text) {
  if (const auto peers = ParseHostFile(text); peers.ok()) RequireUsable(*peers);
  if (const auto cluster = ParseTfConfig(text); cluster.ok()) {
    RequireUsable(cluster->peers);
    Require(cluster->tasks.size() == cluster->peers.size());
    Require(cluster->rank >= 0 && cluster->rank < std::ssize(cluster->peers));
  }
  if (const auto names = ExpandNodeList(text); names.ok()) {
    Require(!names->empty() && names->size() <= kMaxPeers);
  }
  if (const auto counts = ExpandTaskCounts(text); counts.ok()) Require(counts->size() <= kMaxPeers);
}

}  // namespace
}  // namespace ringmend::test

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  ringmend::test::Fuzz({reinterpret_cast<const char*>(data), size});
  return 0;
}
