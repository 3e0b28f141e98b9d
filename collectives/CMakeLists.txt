find_package(hwy CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cc)
ringmend_library(ringmend_collectives
  SOURCES ${sources}
  PUBLIC absl::inlined_vector absl::span absl::statusor absl::strings absl::time Threads::Threads
  PRIVATE hwy::hwy)
target_include_directories(ringmend_collectives PUBLIC include)
