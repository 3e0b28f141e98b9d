#include "collectives/tls/exit.h"

#include <openssl/crypto.h>
#include <openssl/ssl.h>

#include <cstdlib>
#include <mutex>
#include <optional>

namespace ringmend {

#if OPENSSL_VERSION_MAJOR >= 4

void PreventOpenSslCleanupAtExit() {}  // These versions register no exit handler.

#else

namespace {

// Set on the thread that has called exit().
thread_local std::optional<int> exit_code;

void RecordExitCode(int code, void* /*data*/) { exit_code = code; }

// OPENSSL_cleanup calls this before it frees anything. In glibc, an exit() within an exit handler
// runs the remaining handlers and never returns, so only the rest of that cleanup is skipped.
void SkipRestOfCleanup() {
  if (exit_code) std::exit(*exit_code);
}

}  // namespace

void PreventOpenSslCleanupAtExit() {
  static std::once_flag once;
  std::call_once(once, [] {
    OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr);
    // That came too late if the program has used OpenSSL before, as Python's hashlib does, and an
    // exit handler cannot be removed. Both lists below run the latest entry first, so libssl must
    // have added its own by now.
    OPENSSL_init_ssl(0, nullptr);
    on_exit(RecordExitCode, nullptr);
    OPENSSL_atexit(SkipRestOfCleanup);
  });
}

#endif

}  // namespace ringmend
