ringmend_test(layering_test SOURCES layering_test.cc)
target_compile_definitions(layering_test PRIVATE RINGMEND_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
