# Settings, and several workers' gRPC sides in one process.
file(GLOB sources CONFIGURE_DEPENDS *.cc)
ringmend_test(control_test SOURCES ${sources} LINK ringmend_worker ringmend_proto)
