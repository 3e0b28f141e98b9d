# Only the headers of CUDA and NCCL are needed. Their libraries are loaded at run time.
find_package(CUDAToolkit QUIET)
if(CUDAToolkit_FOUND)
  find_path(RINGMEND_NCCL_INCLUDE_DIR nccl.h
    HINTS ${NCCL_ROOT} ENV NCCL_ROOT ${CUDAToolkit_INCLUDE_DIRS} PATH_SUFFIXES include)
endif()

ringmend_library(ringmend_nccl
  SOURCES communicator.cc gpu_staging_buffer.cc launch.cc plan.cc regroup.cc watchdog.cc
    watchdog_thread.cc
  PUBLIC ringmend_host)

if(CUDAToolkit_FOUND AND RINGMEND_NCCL_INCLUDE_DIR)
  message(STATUS "GPU tensors: with CUDA ${CUDAToolkit_VERSION} and ${RINGMEND_NCCL_INCLUDE_DIR}/nccl.h")
  add_library(ringmend_cuda_headers INTERFACE)
  target_include_directories(ringmend_cuda_headers SYSTEM INTERFACE
    ${RINGMEND_NCCL_INCLUDE_DIR} ${CUDAToolkit_INCLUDE_DIRS})
  target_sources(ringmend_nccl PRIVATE gpu.cc library.cc)
  target_link_libraries(ringmend_nccl PRIVATE ringmend_cuda_headers ${CMAKE_DL_LIBS})
else()
  message(STATUS "GPU tensors: left out, for want of the CUDA toolkit or nccl.h")
  target_sources(ringmend_nccl PRIVATE absent.cc)
endif()
