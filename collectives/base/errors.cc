#include "collectives/base/errors.h"

#include <algorithm>

#include "absl/strings/cord.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"

namespace ringmend {
namespace {

constexpr absl::string_view kBlameKey = "ringmend/ranks";
constexpr absl::string_view kLinkKey = "ringmend/link";
constexpr size_t kMostRanksNamed = 32;

std::vector<int> RanksIn(const absl::Status& status, absl::string_view key) {
  std::vector<int> ranks;
  const std::string text(status.GetPayload(key).value_or(absl::Cord()));
  for (const absl::string_view word : absl::StrSplit(text, ',')) {
    if (int rank = 0; absl::SimpleAtoi(word, &rank)) ranks.push_back(rank);
  }
  return ranks;
}

}  // namespace

std::vector<int> LostRanks(const absl::Status& status) { return RanksIn(status, kBlameKey); }

absl::Status Blaming(absl::Status status, const std::vector<int>& ranks) {
  if (!ranks.empty()) status.SetPayload(kBlameKey, absl::Cord(absl::StrJoin(ranks, ",")));
  return status;
}

absl::Status Extended(const absl::Status& status, absl::string_view suffix) {
  return Blaming({status.code(), absl::StrCat(status.message(), suffix)}, LostRanks(status));
}

absl::Status LinkFailure(int peer, absl::string_view what) {
  absl::Status status = absl::UnavailableError(what);
  status.SetPayload(kLinkKey, absl::Cord(absl::StrCat(peer)));
  return status;
}

std::optional<int> PeerOfLinkFailure(const absl::Status& status) {
  const std::vector<int> peers = RanksIn(status, kLinkKey);
  if (peers.empty()) return std::nullopt;
  return peers.front();
}

std::string NameRanks(const std::vector<int>& ranks) {
  const size_t named = std::min(ranks.size(), kMostRanksNamed);
  std::string text = absl::StrCat(ranks.size() == 1 ? "rank " : "ranks ",
                                  absl::StrJoin(ranks.data(), ranks.data() + named, ", "));
  if (named < ranks.size()) absl::StrAppend(&text, " and ", ranks.size() - named, " more");
  return text;
}

}  // namespace ringmend
