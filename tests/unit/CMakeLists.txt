# Tests of the core, which needs no gRPC and so also runs under the sanitizers.
find_package(hwy CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cc)
ringmend_test(unit_test SOURCES ${sources} ${PROJECT_SOURCE_DIR}/client/scheduler.cc LINK hwy::hwy)
foreach(library ringmend_collectives ringmend_shm ringmend_tcp ringmend_health)
  target_link_libraries(unit_test PRIVATE $<TARGET_NAME_IF_EXISTS:${library}>)
endforeach()

# GCC 12 takes the unused part of an inlined vector for an uninitialised value.
set_source_files_properties(check_test.cc communicator_test.cc PROPERTIES
  COMPILE_OPTIONS -Wno-maybe-uninitialized)
