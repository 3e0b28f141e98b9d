file(GLOB sources CONFIGURE_DEPENDS *.cc)
ringmend_library(ringmend_tcp SOURCES ${sources} PUBLIC ringmend_collectives)
