#include "client/python/blocking.h"

#include <nanobind/stl/vector.h>
#include <unistd.h>

#include "absl/cleanup/cleanup.h"
#include "collectives/base/interrupt.h"
#include "ringmend/outcome.h"

namespace ringmend::python {
namespace {

namespace nb = nanobind;

thread_local bool in_signal_handler = false;

bool RunSignalHandlers() {
  // Python runs signal handlers on the main thread only, so other threads skip taking the GIL.
  if (gettid() != getpid() || in_signal_handler) return false;
  const nb::gil_scoped_acquire gil;
  if (PyErr_Occurred() != nullptr) return true;
  in_signal_handler = true;
  const bool raised = PyErr_CheckSignals() != 0;
  in_signal_handler = false;
  return raised;
}

// Once the interpreter is shutting down, Python ends a daemon thread that asks for the GIL by
// unwinding its stack, which aborts the process at the first noexcept frame. Such a thread sleeps
// here instead until the process exits.
void RetakeGil(PyThreadState* state) {
  absl::Cleanup sleep_if_unwound = [] {
    while (true) pause();
  };
  PyEval_RestoreThread(state);
  std::move(sleep_if_unwound).Cancel();
}

}  // namespace

void Blocking(absl::FunctionRef<void()> call) {
  SetInterruptPoll(RunSignalHandlers);
  {
    const absl::Cleanup retake = [state = PyEval_SaveThread()] { RetakeGil(state); };
    call();
  }
  if (PyErr_Occurred() != nullptr) throw nb::python_error();
}

bool InSignalHandler() { return in_signal_handler; }

void Raise(const absl::Status& status) {
  const nb::object error =
      nb::module_::import_("ringmend._errors")
          .attr("from_status")(absl::StatusCodeToString(status.code()).c_str(),
                               nb::bytes(status.message().data(), status.message().size()),
                               LostRanks(status));
  PyErr_SetObject(error.type().ptr(), error.ptr());
  throw nb::python_error();
}

}  // namespace ringmend::python
