# GCC 12 takes the unused part of an inlined vector for an uninitialised value.
add_compile_options(-Wno-maybe-uninitialized)

ringmend_library(ringmend_client PUBLIC ringmend_ipc ringmend_nccl ringmend_shm)
target_include_directories(ringmend_client PUBLIC include)

ringmend_library(ringmend_daemon_client FOLDER daemon PUBLIC ringmend_client PRIVATE ringmend_proto)
ringmend_library(ringmend_embedded FOLDER embedded
  PUBLIC ringmend_client PRIVATE ringmend_daemon_client ringmend_worker)
add_library(ringmend::ringmend ALIAS ringmend_embedded)

if(NOT SKBUILD)
  include(${PROJECT_SOURCE_DIR}/cmake/Package.cmake)
endif()
