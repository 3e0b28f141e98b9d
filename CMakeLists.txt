cmake_minimum_required(VERSION 3.22)
project(ringmend VERSION 0.1.0 LANGUAGES C CXX)

option(RINGMEND_TESTS "Build the tests, examples and benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(RINGMEND_PYTHON "Build the Python module" OFF)
set(RINGMEND_SANITIZE "" CACHE STRING
    "Sanitizers, such as address,undefined or thread. Builds only the core, which has no gRPC")

include(cmake/Toolchain.cmake)

find_package(absl CONFIG REQUIRED)
find_package(Threads REQUIRED)

# Folders that exist are built, in the order in which they may include one another.
function(ringmend_add_folders)
  foreach(folder IN LISTS ARGN)
    if(EXISTS ${PROJECT_SOURCE_DIR}/${folder}/CMakeLists.txt)
      add_subdirectory(${folder})
    endif()
  endforeach()
endfunction()

ringmend_add_folders(collectives collectives/nccl health)
if(NOT RINGMEND_SANITIZE)
  ringmend_add_folders(proto collectives/grpc server client cli)
  if(RINGMEND_PYTHON)
    ringmend_add_folders(client/python)
  endif()
endif()
if(RINGMEND_TESTS)
  enable_testing()
  ringmend_add_folders(tests)
  if(NOT RINGMEND_SANITIZE)
    ringmend_add_folders(examples bench)
  endif()
endif()
