#include "collectives/nccl/regroup.h"

#include <algorithm>

namespace ringmend {

Regrouping ChooseRegrouping(std::span<const NcclOffer> offers) {
  const NcclOffer& first = offers.front();
  if (first.parent == 0) return {};
  const auto holds_parent = [&](const NcclOffer& offer) { return offer.parent == first.parent; };
  const auto all_can = [&](uint64_t ability) {
    return std::ranges::all_of(
        offers, [&](const NcclOffer& offer) { return (offer.abilities & ability) != 0; });
  };
  const auto holders = std::ranges::find_if_not(offers, holds_parent) - offers.begin();
  if (holders < std::ssize(offers)) {
    const bool grows = holders == first.parent_size && all_can(NcclOffer::kCanGrow);
    return {grows ? Regrouping::Kind::kGrow : Regrouping::Kind::kInit};
  }
  if (holders >= first.parent_size || !all_can(NcclOffer::kCanShrink)) return {};
  Regrouping shrink{Regrouping::Kind::kShrink};
  for (int rank = 0; rank < first.parent_size; ++rank) {
    if (!std::ranges::binary_search(offers, rank, {}, &NcclOffer::parent_rank)) {
      shrink.excluded.push_back(rank);
    }
  }
  return shrink;
}

}  // namespace ringmend
