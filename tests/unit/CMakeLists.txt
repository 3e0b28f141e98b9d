# Tests of the core, which needs no gRPC and so also runs under the sanitizers.
find_package(hwy CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cc)
ringmend_test(unit_test SOURCES ${sources} ${PROJECT_SOURCE_DIR}/client/scheduler.cc LINK hwy::hwy)
foreach(library ringmend_collectives ringmend_shm ringmend_tcp ringmend_health)
  target_link_libraries(unit_test PRIVATE $<TARGET_NAME_IF_EXISTS:${library}>)
endforeach()
