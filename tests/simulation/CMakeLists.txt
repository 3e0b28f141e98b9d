file(GLOB sources CONFIGURE_DEPENDS *.cc)
ringmend_test(simulation_test SOURCES ${sources} LINK ringmend_membership)
