#include "health/membership/view.h"

#include <algorithm>

namespace ringmend {

const Member* View::Find(Rank rank) const {
  auto found = std::ranges::lower_bound(members, rank, {}, &Member::rank);
  return found != members.end() && found->rank == rank ? &*found : nullptr;
}

bool View::Has(const Member& member) const {
  const Member* found = Find(member.rank);
  return found != nullptr && found->Is(member);
}

const Member& View::Donor() const { return *std::ranges::min_element(members, {}, &Member::since); }

bool View::AdmitsAnyone() const {
  return std::ranges::any_of(members, [&](const Member& member) { return member.since == epoch; });
}

}  // namespace ringmend
