add_executable(test_trainer trainer.cc)
target_link_libraries(test_trainer PRIVATE ringmend_embedded ringmend_collectives)

ringmend_library(ringmend_test_support
  SOURCES certificates.cc cluster.cc network.cc process.cc
  PUBLIC ringmend_launch GTest::gtest
  PRIVATE ringmend_worker)
