// The first step of every call: an all-gather of each member's record, which is its Signature and a
// small payload.
//
// It is Bruck's algorithm, which takes log2(n) rounds over links that do not depend on the call. In
// the round of distance d, a member sends the records that it has to the member d positions before
// it, which doubles the number of records there.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "collectives/call.h"
#include "collectives/host/link_cache.h"
#include "collectives/host/progress_engine.h"
#include "collectives/signature.h"

namespace ringmend {

class SignatureExchange {
 public:
  static constexpr size_t kMaxPayload = size_t{128} << 10;

  SignatureExchange(Members members, size_t index, LinkCache& links, ProgressEngine& engine);

  // Starts this member's record, and returns its payload to be filled in.
  MutableBytes Prepare(size_t payload_size);

  // If the members' calls differ, every member gets FAILED_PRECONDITION with two of the calls
  // described.
  absl::Status Run(const Call& call, uint64_t sequence);

  // Valid from Run until the next Prepare. Its size is whatever that member sent.
  Bytes PayloadOf(size_t index) const;

 private:
  struct Header {
    Signature signature;
    uint64_t payload_size = 0;
  };

  Header HeaderOf(size_t index) const;
  absl::Status AllGatherRecords();
  absl::Status Round(size_t distance);
  bool Agreed() const;
  absl::Status DescribeMismatch(const Call& call, uint64_t sequence);
  std::pair<size_t, size_t> FindMismatch(const std::vector<Signature>& signatures,
                                         size_t row) const;

  const Members members_;
  const size_t index_;
  LinkCache& links_;
  ProgressEngine& engine_;
  // This member's record, then those of the members after it. The vector never shrinks.
  std::vector<std::byte> records_;
  std::vector<size_t> starts_;  // The offset of each record, and the end of the last.
};

}  // namespace ringmend
