// Chooses the network interface for NCCL's sockets.
#pragma once

#include "server/config/settings.h"

namespace ringmend {

// Sets NCCL_SOCKET_IFNAME to the interface of this worker's address, unless the environment or one
// of NCCL's configuration files has it. Other threads may read the environment meanwhile.
void SetNcclInterface(const Settings& settings);

}  // namespace ringmend
