// The protocol for small calls. Each member's input travels as the payload of the signature
// exchange, and each member then computes the result locally, so no further round trip is needed.
// Where the exchange has several rounds, an all-reduce is computed in those rounds instead.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "collectives/call.h"
#include "collectives/host/signature_exchange.h"
#include "collectives/host/staging_buffer.h"

namespace ringmend {

class EagerProtocol {
 public:
  EagerProtocol(Members members, size_t index, SignatureExchange& signatures, StagingBuffer& stage)
      : members_(std::move(members)), index_(index), signatures_(signatures), staging_(stage) {}

  // Whether the call is small enough. Members that made the same call get the same answer.
  bool Takes(const Call& call) const;
  absl::Status Run(const Call& call, uint64_t sequence);

 private:
  bool ReducesInRounds(const Call& call) const;
  absl::Status RunInRounds(const Call& call, uint64_t sequence);
  size_t PayloadSize(const Call& call, size_t index) const;
  absl::Status OpenInputs(const Call& call);
  absl::Status StoreOutputs();
  absl::Status WriteOutputs(const Call& call);
  void Reduce(const Call& call, DType dtype, size_t offset, MutableBytes out);

  const Members members_;
  const size_t index_;
  SignatureExchange& signatures_;
  StagingBuffer& staging_;
  std::vector<MutableBytes> opened_;
  std::vector<std::byte> partial_;
};

}  // namespace ringmend
