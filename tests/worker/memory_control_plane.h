// Stands in for gRPC between workers of one process. memory_control_plane.cc defines
// ControlPlane::Create and Inspector::Create. Probing, membership and links are the product's own.
#pragma once

#include <string>

namespace ringmend::test {

// From now on nothing reaches or leaves the worker at `address`, and probes to it are refused.
void Unplug(const std::string& address);

}  // namespace ringmend::test
