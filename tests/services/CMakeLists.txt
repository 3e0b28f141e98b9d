# What a running worker offers to other programs: its gRPC services, TLS, status and metrics.
if(NOT TARGET ringmend_cli)
  return()
endif()

file(GLOB sources CONFIGURE_DEPENDS *.cc)
ringmend_test(services_test
  SOURCES ${sources}
  LINK ringmend_test_support ringmend_server ringmend_proto
  DEPENDS ringmend_cli test_trainer)
