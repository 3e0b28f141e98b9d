// Chooses how a group's next NCCL communicator is made from what is left of its previous one.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace ringmend {

// What one member can contribute. The members exchange these as bytes.
struct NcclOffer {
  static constexpr uint64_t kCanShrink = 1;
  static constexpr uint64_t kCanGrow = 2;

  uint64_t parent = 0;  // Names its previous communicator, or is zero if it has no usable one.
  int32_t parent_rank = 0;
  int32_t parent_size = 0;
  uint64_t abilities = 0;
};

struct Regrouping {
  enum class Kind : uint8_t { kInit, kShrink, kGrow };

  Kind kind = Kind::kInit;
  std::vector<int> excluded;  // For kShrink, the parent's ranks that are gone.
};

// `offers` has one entry for each member, so all members choose alike. A member's rank in NCCL must
// be its position, and NCCL puts new ranks last, so kGrow needs the new members to come last.
Regrouping ChooseRegrouping(std::span<const NcclOffer> offers);

}  // namespace ringmend
