find_package(hwy CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cc)
ringmend_library(ringmend_collectives
  SOURCES ${sources}
  PUBLIC absl::inlined_vector absl::span absl::statusor absl::strings absl::synchronization absl::time Threads::Threads
  PRIVATE hwy::hwy)
target_include_directories(ringmend_collectives PUBLIC include)

# A fused multiply-add rounds once where other processors round twice. GCC 12's vectoriser fuses
# complex products even when told not to, and the loops that matter are vectorised by hand.
set_source_files_properties(kernels.cc PROPERTIES
  COMPILE_OPTIONS "-ffp-contract=off;-fno-tree-vectorize")
