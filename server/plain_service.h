// The Collectives service of collectives.proto, for trainers that use a stock gRPC client.
#pragma once

#include <memory>

#include "server/seat.h"

namespace ringmend {

class PlainService {
 public:
  // `seat` must outlive the result.
  static std::unique_ptr<PlainService> Make(Seat& seat);
  virtual ~PlainService() = default;

  virtual grpc::Service* service() = 0;
  // Waits until no call uses the seat's worker, which must be closed or aborted if there is one.
  // Later calls are refused.
  virtual void Stop() = 0;
};

}  // namespace ringmend
