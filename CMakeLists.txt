cmake_minimum_required(VERSION 3.22)
project(ringmend VERSION 0.1.0 LANGUAGES C CXX)

option(RINGMEND_TESTS "Build the tests, examples and benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(RINGMEND_PYTHON "Build the Python module" OFF)
set(RINGMEND_SANITIZE "" CACHE STRING "Sanitizers: address,undefined or thread")

include(cmake/Toolchain.cmake)

find_package(absl CONFIG REQUIRED)
find_package(OpenSSL 3 REQUIRED)
find_package(Threads REQUIRED)

# Generated code comes before the sanitizers' flags, so that builds share its objects through ccache.
add_subdirectory(proto)
if(RINGMEND_SANITIZE)
  add_compile_options(-fsanitize=${RINGMEND_SANITIZE} -fno-sanitize-recover=all -O1 -g1 -UNDEBUG)
  add_link_options(-fsanitize=${RINGMEND_SANITIZE})
endif()

# In the order in which they may include one another.
set(folders collectives collectives/nccl ipc health collectives/grpc server client cli)
if(RINGMEND_PYTHON)
  list(APPEND folders client/python)
endif()
if(RINGMEND_TESTS)
  enable_testing()
  list(APPEND folders tests examples bench)
endif()
foreach(folder IN LISTS folders)
  add_subdirectory(${folder})
endforeach()
