# on-failure=continue, with real processes.
add_executable(test_survivor survivor.cc)
target_link_libraries(test_survivor PRIVATE ringmend_embedded ringmend_collectives)

ringmend_test(continue_test
  SOURCES calls_test.cc chaos_test.cc groups_test.cc growth_test.cc jobs_test.cc renewal_test.cc
  LINK ringmend_test_support ringmend_embedded
  DEPENDS ringmend_cli test_survivor test_trainer
  TIMEOUT 900
  SHARDS 2)
target_compile_definitions(continue_test PRIVATE RINGMEND_SURVIVOR="$<TARGET_FILE:test_survivor>")
