find_package(GTest CONFIG REQUIRED)
add_custom_target(test_programs)

# ringmend_test(NAME SOURCES ... [LINK ...] [DEPENDS ...] [TIMEOUT SECONDS] [SHARDS N] [OWN_MAIN])
#
# A GoogleTest executable that ctest runs as one process, or as N that divide its cases between
# them. DEPENDS names the programs that it starts. TIMEOUT is for each process.
function(ringmend_test name)
  cmake_parse_arguments(arg "OWN_MAIN" "TIMEOUT;SHARDS" "SOURCES;LINK;DEPENDS" ${ARGN})
  if(NOT arg_TIMEOUT)
    set(arg_TIMEOUT 300)
  endif()

  add_executable(${name} ${arg_SOURCES})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR})
  target_link_libraries(${name} PRIVATE ${arg_LINK} GTest::gmock GTest::gtest)
  if(NOT arg_OWN_MAIN)
    target_link_libraries(${name} PRIVATE GTest::gtest_main)
  endif()
  add_dependencies(test_programs ${name})
  if(arg_DEPENDS)
    add_dependencies(${name} ${arg_DEPENDS})
  endif()

  if(NOT arg_SHARDS)
    add_test(NAME ${name} COMMAND ${name})
    set_tests_properties(${name} PROPERTIES TIMEOUT ${arg_TIMEOUT})
    return()
  endif()
  math(EXPR last "${arg_SHARDS} - 1")
  foreach(shard RANGE ${last})
    add_test(NAME ${name}.${shard} COMMAND ${name})
    set_tests_properties(${name}.${shard} PROPERTIES
      TIMEOUT ${arg_TIMEOUT}
      ENVIRONMENT "GTEST_TOTAL_SHARDS=${arg_SHARDS};GTEST_SHARD_INDEX=${shard}")
  endforeach()
endfunction()

file(GLOB lists CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} */CMakeLists.txt)
if(RINGMEND_SANITIZE STREQUAL thread)
  # Debian's gRPC is not instrumented, so ThreadSanitizer would take its locking for races.
  list(FILTER lists INCLUDE REGEX "^(unit|simulation|worker)/")
elseif(RINGMEND_SANITIZE)
  set(RINGMEND_SANITIZE_ALSO "" CACHE STRING "More folders of tests to build with AddressSanitizer")
  set(folders unit simulation worker control support services continue c ${RINGMEND_SANITIZE_ALSO})
  list(JOIN folders "|" folders)
  list(FILTER lists INCLUDE REGEX "^(${folders})/")
endif()
foreach(list IN LISTS lists)
  cmake_path(GET list PARENT_PATH folder)
  add_subdirectory(${folder})
  # These mostly wait for other processes, and compile twice as fast without optimization.
  if(folder MATCHES "^(c|client|continue|control|exhaustion|layering|scenarios|services|support|worker)$")
    get_directory_property(targets DIRECTORY ${folder} BUILDSYSTEM_TARGETS)
    set_property(TARGET ${targets} APPEND PROPERTY COMPILE_OPTIONS -O0)
  endif()
endforeach()
