// The one signal handler of the library, which on-sigterm=leave installs.
#pragma once

namespace ringmend {

// While any exists, SIGTERM is recorded instead of ending the process. A handler that the program
// had installed still runs.
class SigtermHandler {
 public:
  SigtermHandler();
  SigtermHandler(const SigtermHandler&) = delete;
  SigtermHandler& operator=(const SigtermHandler&) = delete;
  ~SigtermHandler();

  // Whether SIGTERM has come since this was made.
  bool received() const;

 private:
  const int signals_before_;
};

}  // namespace ringmend
