add_executable(conformance_rank
  array.cc collectives_cases.cc groups_cases.cc rank.cc reference.cc values_cases.cc)
target_link_libraries(conformance_rank PRIVATE ringmend_embedded ringmend_collectives GTest::gtest)

ringmend_test(conformance_test
  SOURCES conformance_test.cc
  LINK ringmend_test_support
  DEPENDS conformance_rank ringmend_cli
  TIMEOUT 900
  SHARDS 2)
