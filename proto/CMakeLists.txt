# Newer protobuf releases ship a package that knows their own dependencies; Debian 12's has none.
find_package(Protobuf CONFIG QUIET)
if(NOT Protobuf_FOUND)
  find_package(Protobuf MODULE REQUIRED)
endif()
find_package(gRPC CONFIG REQUIRED)

file(GLOB protos CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} ringmend/v1/*.proto)
set(sources)
foreach(proto IN LISTS protos)
  cmake_path(REMOVE_EXTENSION proto OUTPUT_VARIABLE stem)
  set(outputs ${stem}.pb.h ${stem}.pb.cc)
  set(service_flags)
  file(STRINGS ${proto} services REGEX "^service ")
  if(services)
    list(APPEND outputs ${stem}.grpc.pb.h ${stem}.grpc.pb.cc)
    set(service_flags --grpc_out=. --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>)
  endif()
  list(TRANSFORM outputs PREPEND ${CMAKE_CURRENT_BINARY_DIR}/)
  add_custom_command(
    OUTPUT ${outputs}
    COMMAND protobuf::protoc -I ${CMAKE_CURRENT_SOURCE_DIR} --cpp_out=. ${service_flags} ${proto}
    DEPENDS ${proto}
    VERBATIM)
  list(APPEND sources ${outputs})
endforeach()

ringmend_library(ringmend_proto SOURCES ${sources} PUBLIC gRPC::grpc++ protobuf::libprotobuf)
target_include_directories(ringmend_proto SYSTEM PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
set_target_properties(ringmend_proto PROPERTIES UNITY_BUILD OFF)  # The files reuse private names.
# Generated code is large, and none of it is on the path of tensor bytes.
target_compile_options(ringmend_proto PRIVATE -O1 -w)
# Messages have another layout under ThreadSanitizer.
if(RINGMEND_SANITIZE STREQUAL thread)
  target_compile_options(ringmend_proto PRIVATE -fsanitize=thread)
endif()

# Imported targets are visible only in the folder that found them.
add_library(ringmend_reflection INTERFACE)
target_link_libraries(ringmend_reflection INTERFACE gRPC::grpc++_reflection)
