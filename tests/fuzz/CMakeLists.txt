# libFuzzer targets, which scripts/fuzz builds and runs. They are no part of the default build.
find_library(RINGMEND_LIBFUZZER clang_rt.fuzzer-${CMAKE_SYSTEM_PROCESSOR}
  PATHS /usr/lib/llvm-16/lib/clang/16/lib/linux)
if(NOT TARGET ringmend_daemon OR NOT RINGMEND_LIBFUZZER)
  return()
endif()

set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)

# The code that reads untrusted bytes, compiled again. Its objects take the place of the library's.
set(patterns collectives/*.cc collectives/base/*.cc collectives/host/*.cc collectives/shm/*.cc
             collectives/grpc/frame.cc ipc/*.cc
             server/bootstrap/cluster_formats.cc server/daemon/local_session.cc)
list(TRANSFORM patterns PREPEND ${PROJECT_SOURCE_DIR}/)
file(GLOB sources CONFIGURE_DEPENDS ${patterns})
list(FILTER sources EXCLUDE REGEX "/kernels[^/]*$")
add_library(fuzzed OBJECT EXCLUDE_FROM_ALL ${sources})
target_link_libraries(fuzzed PUBLIC ringmend_daemon ringmend_proto)
target_compile_options(fuzzed
  PRIVATE -O1 -g1 ${sanitizers} -fsanitize-coverage=trace-pc,trace-cmp -w)
set_target_properties(fuzzed PROPERTIES EXPORT_COMPILE_COMMANDS OFF)  # Or it is linted twice.
target_link_options(fuzzed PUBLIC ${sanitizers}
  LINKER:--wrap=__sanitizer_cov_trace_pc,--allow-multiple-definition)

foreach(name cluster commands frames)
  add_executable(${name}_fuzz EXCLUDE_FROM_ALL ${name}_fuzz.cc coverage.cc)
  target_link_libraries(${name}_fuzz PRIVATE fuzzed ${RINGMEND_LIBFUZZER})
endforeach()
