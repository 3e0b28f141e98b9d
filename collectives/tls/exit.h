// OpenSSL frees its global state in an exit handler. gRPC's threads, and those of a worker that is
// still open, outlive main and would go on using that state.
#pragma once

namespace ringmend {

// Keeps OpenSSL's state allocated until the process is gone. Call it before any use of TLS.
void PreventOpenSslCleanupAtExit();

}  // namespace ringmend
