file(GLOB sources CONFIGURE_DEPENDS *.cc)
ringmend_library(ringmend_health
  SOURCES ${sources}
  PUBLIC absl::span absl::statusor absl::strings absl::synchronization absl::time Threads::Threads)
