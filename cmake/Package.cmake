# What find_package(ringmend) and pkg-config find: one shared library. Its C++ users need only
# Abseil, and its C users only DLPack's header.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

find_path(RINGMEND_DLPACK_INCLUDE_DIR dlpack/dlpack.h REQUIRED)
file(GLOB c_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/client/c/*.cc)
set(symbols ${CMAKE_CURRENT_BINARY_DIR}/symbols.map)
configure_file(${CMAKE_CURRENT_LIST_DIR}/symbols.map.in ${symbols} @ONLY)

add_library(ringmend_shared SHARED ${c_sources}
  $<TARGET_OBJECTS:ringmend_client> $<TARGET_OBJECTS:ringmend_embedded>)
set_target_properties(ringmend_shared PROPERTIES
  OUTPUT_NAME ringmend
  EXPORT_NAME ringmend
  SOVERSION 1
  LINK_DEPENDS ${symbols}
  INSTALL_RPATH_USE_LINK_PATH ON)
target_link_options(ringmend_shared PRIVATE LINKER:--version-script=${symbols},-Bsymbolic-functions)
target_include_directories(ringmend_shared SYSTEM PRIVATE ${RINGMEND_DLPACK_INCLUDE_DIR})
target_compile_features(ringmend_shared PUBLIC cxx_std_20)
target_link_libraries(ringmend_shared
  PUBLIC absl::inlined_vector absl::span absl::statusor absl::time
  PRIVATE ringmend_embedded)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/ringmend)
install(TARGETS ringmend_shared EXPORT ringmend INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(EXPORT ringmend NAMESPACE ringmend:: FILE ringmendTargets.cmake DESTINATION ${package_folder})
install(DIRECTORY ${PROJECT_SOURCE_DIR}/client/include/ ${PROJECT_SOURCE_DIR}/collectives/include/
  TYPE INCLUDE)
install(FILES ${PROJECT_SOURCE_DIR}/cmake/ringmendConfig.cmake
  ${CMAKE_CURRENT_BINARY_DIR}/ringmendConfigVersion.cmake DESTINATION ${package_folder})
write_basic_package_version_file(ringmendConfigVersion.cmake COMPATIBILITY AnyNewerVersion)

set(pc_folder ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
file(RELATIVE_PATH prefix_from_pc_folder /${pc_folder} /)
configure_file(${CMAKE_CURRENT_LIST_DIR}/ringmend.pc.in ringmend.pc @ONLY)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/ringmend.pc DESTINATION ${pc_folder})
