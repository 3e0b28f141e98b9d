file(GLOB sources CONFIGURE_DEPENDS *.cc)
ringmend_library(ringmend_shm SOURCES ${sources} PUBLIC ringmend_collectives)
