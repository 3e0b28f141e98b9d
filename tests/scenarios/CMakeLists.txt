file(GLOB sources CONFIGURE_DEPENDS *.cc)
ringmend_test(scenarios_test
  SOURCES ${sources}
  LINK ringmend_test_support ringmend_worker ringmend_proto
  DEPENDS ringmend_cli ringmend_shared test_trainer
  TIMEOUT 900
  SHARDS 4)
set_source_files_properties(package_test.cc PROPERTIES COMPILE_DEFINITIONS
  "RINGMEND_CMAKE=\"${CMAKE_COMMAND}\";RINGMEND_BUILD=\"${PROJECT_BINARY_DIR}\";RINGMEND_CONSUMER=\"${CMAKE_CURRENT_SOURCE_DIR}/consumer\"")
