file(GLOB sources CONFIGURE_DEPENDS *.cc)
ringmend_library(ringmend_client
  SOURCES ${sources}
  PUBLIC ringmend_collectives ringmend_nccl ringmend_shm
  PRIVATE ringmend_proto)
target_include_directories(ringmend_client PUBLIC include)
target_compile_definitions(ringmend_client PRIVATE RINGMEND_VERSION="${PROJECT_VERSION}")
# GCC 12 takes the unused part of an inlined vector for an uninitialised value.
set_source_files_properties(group.cc group_impl.cc PROPERTIES COMPILE_OPTIONS -Wno-maybe-uninitialized)

file(GLOB sources CONFIGURE_DEPENDS embedded/*.cc)
ringmend_library(ringmend_embedded SOURCES ${sources} PUBLIC ringmend_client PRIVATE ringmend_server)
add_library(ringmend::ringmend ALIAS ringmend_embedded)

if(NOT SKBUILD)
  include(${PROJECT_SOURCE_DIR}/cmake/Package.cmake)
endif()
