# The programs that bench/compare and bench/check start. The target `bench` builds all they need.
ringmend_library(ringmend_bench_sweep
  SOURCES ../cli/bench/pattern.cc ../cli/bench/sweep.cc programs/flags.cc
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

# bench/compare sets this to the folder into which `scripts/setup mpi` installs further libraries.
set(RINGMEND_MPI_FOLDER "" CACHE PATH "Has a prefix for each further MPI library to time")
if(RINGMEND_MPI_FOLDER)
  file(GLOB prefixes ${RINGMEND_MPI_FOLDER}/*)
  foreach(prefix IN LISTS prefixes)
    get_filename_component(name ${prefix} NAME)
    add_executable(bench_${name} programs/mpi.cc)
    target_include_directories(bench_${name} SYSTEM PRIVATE ${prefix}/include)
    target_compile_definitions(bench_${name} PRIVATE MPICH_SKIP_MPICXX)
    target_link_libraries(bench_${name} PRIVATE ringmend_bench_sweep ${prefix}/lib/libmpi.so)
    set_target_properties(bench_${name} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
    add_custom_command(TARGET bench_${name} POST_BUILD
      COMMAND ln -sfn ${prefix} $<TARGET_FILE_DIR:bench_${name}>/${name})
    add_dependencies(bench bench_${name})
  endforeach()
endif()

if(TARGET ringmend_cuda_headers)
  add_executable(bench_nccl programs/nccl.cc ../cli/bench/gpu.cc)
  target_link_libraries(bench_nccl
    PRIVATE ringmend_bench_sweep ringmend_cuda_headers ringmend_embedded)
  add_dependencies(bench bench_nccl)
endif()
