file(GLOB sources CONFIGURE_DEPENDS *.cc)
ringmend_library(ringmend_grpc SOURCES ${sources} PUBLIC ringmend_collectives ringmend_proto)
