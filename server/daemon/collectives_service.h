// The Collectives service of collectives.proto, for trainers that use a stock gRPC client.
#pragma once

#include "server/daemon/trainer_seat.h"

namespace ringmend {

class CollectivesService {
 public:
  // `seat` must outlive the server. The result is never destroyed, because a handler that is stuck
  // writing to a frozen client may outlast both.
  static CollectivesService& Make(TrainerSeat& seat);
  virtual ~CollectivesService() = default;

  virtual grpc::Service* service() = 0;
  // Waits until no call uses the seat's worker, which must be closed or aborted if there is one.
  // Later calls are refused.
  virtual void Stop() = 0;
};

}  // namespace ringmend
