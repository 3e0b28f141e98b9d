find_package(nlohmann_json CONFIG REQUIRED)
# Debian's CMake package for it also asks for libraries that only its push client needs.
find_package(PkgConfig REQUIRED)
pkg_check_modules(prometheus REQUIRED IMPORTED_TARGET GLOBAL prometheus-cpp-pull)

file(GLOB sources CONFIGURE_DEPENDS *.cc)
ringmend_library(ringmend_server
  SOURCES ${sources}
  PUBLIC ringmend_collectives ringmend_health ringmend_nccl
         $<TARGET_NAME_IF_EXISTS:ringmend_shm> $<TARGET_NAME_IF_EXISTS:ringmend_tcp>
  PRIVATE nlohmann_json::nlohmann_json PkgConfig::prometheus
          ringmend_proto ringmend_reflection $<TARGET_NAME_IF_EXISTS:ringmend_grpc>)
target_compile_definitions(ringmend_server PRIVATE RINGMEND_VERSION="${PROJECT_VERSION}")
