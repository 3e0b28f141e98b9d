# What a running worker offers to other programs: its gRPC services, TLS, status and metrics.
if(NOT TARGET ringmend_cli)
  return()
endif()

find_package(nlohmann_json CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cc)
ringmend_test(services_test
  SOURCES ${sources}
  LINK ringmend_test_support nlohmann_json::nlohmann_json ringmend_worker ringmend_proto
  DEPENDS ringmend_cli test_trainer)
target_compile_options(services_test PRIVATE -O0)
