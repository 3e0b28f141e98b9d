# The programs that bench/compare and bench/check start. The target `bench` builds all they need.
ringmend_library(ringmend_bench_sweep
  SOURCES ../cli/bench_pattern.cc ../cli/bench_sweep.cc programs/flags.cc
  PUBLIC absl::flags absl::flags_parse absl::str_format ringmend_collectives)

add_executable(bench_limits programs/limits.cc)
target_link_libraries(bench_limits PRIVATE ringmend_bench_sweep)

add_executable(bench_rank programs/rank.cc)
target_link_libraries(bench_rank PRIVATE ringmend_embedded ringmend_collectives absl::str_format)

add_custom_target(bench)
add_dependencies(bench bench_limits bench_rank ringmend_cli)
if(RINGMEND_PYTHON)
  add_dependencies(bench ringmend_python)
endif()

set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI COMPONENTS CXX QUIET)
if(MPI_CXX_FOUND)
  add_executable(bench_mpi programs/mpi.cc)
  target_link_libraries(bench_mpi PRIVATE ringmend_bench_sweep MPI::MPI_CXX)
  add_dependencies(bench bench_mpi)
endif()

if(TARGET ringmend_cuda_headers)
  add_executable(bench_nccl programs/nccl.cc ../cli/bench_gpu.cc)
  target_link_libraries(bench_nccl
    PRIVATE ringmend_bench_sweep ringmend_cuda_headers ringmend_embedded)
  add_dependencies(bench bench_nccl)
endif()
