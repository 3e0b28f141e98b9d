# The test compiles trainer.c itself, as a user would. This target only gives clang-tidy its flags.
add_library(c_trainer OBJECT EXCLUDE_FROM_ALL trainer.c)
target_include_directories(c_trainer PRIVATE ${PROJECT_SOURCE_DIR}/client/include)

ringmend_test(c_test SOURCES c_test.cc LINK ringmend_test_support DEPENDS ringmend_cli ringmend_shared)
target_compile_definitions(c_test PRIVATE
  RINGMEND_CMAKE="${CMAKE_COMMAND}"
  RINGMEND_BUILD="${PROJECT_BINARY_DIR}"
  RINGMEND_TESTS="${PROJECT_SOURCE_DIR}/tests"
  RINGMEND_LIBRARY="$<TARGET_FILE:ringmend_shared>")
