// The handler through which XLA's compiled programs make calls, for ringmend.jax.
#pragma once

#include <nanobind/nanobind.h>

namespace ringmend::python {

// Adds the functions whose names start with `xla_`. Without jaxlib's headers it adds nothing.
void BindXla(nanobind::module_& module);

}  // namespace ringmend::python
