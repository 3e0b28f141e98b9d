// Calls so small that their data rides with the roll call, after which each member works out the
// result for itself. They need no further round.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "collectives/call.h"
#include "collectives/host/signature_exchange.h"
#include "collectives/host/staging_buffer.h"

namespace ringmend {

// Members that agree about a call agree about this.
bool IsEager(const Call& call, size_t members);

class EagerProtocol {
 public:
  EagerProtocol(Members members, size_t index, SignatureExchange& signatures, StagingBuffer& stage)
      : members_(std::move(members)), index_(index), signatures_(signatures), stage_(stage) {}

  absl::Status Run(const Call& call, uint64_t sequence);

 private:
  size_t PayloadSize(const Call& call, size_t index) const;
  absl::Status Board(const Call& call);
  absl::Status Alight(const Call& call);
  void Reduce(const Call& call, DType dtype, size_t offset, MutableBytes out);

  const Members members_;
  const size_t index_;
  SignatureExchange& signatures_;
  StagingBuffer& stage_;
  std::vector<MutableBytes> opened_;
  std::vector<std::byte> partial_;
};

}  // namespace ringmend
