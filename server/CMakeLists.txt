find_package(nlohmann_json CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cc)
ringmend_library(ringmend_server
  SOURCES ${sources}
  PUBLIC ringmend_collectives ringmend_health ringmend_nccl
         $<TARGET_NAME_IF_EXISTS:ringmend_shm> $<TARGET_NAME_IF_EXISTS:ringmend_tcp>
  PRIVATE nlohmann_json::nlohmann_json
          ringmend_proto ringmend_reflection $<TARGET_NAME_IF_EXISTS:ringmend_grpc>)
target_compile_definitions(ringmend_server PRIVATE RINGMEND_VERSION="${PROJECT_VERSION}")
