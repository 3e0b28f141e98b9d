# What find_package(ringmend) finds: one shared library, whose users need only Abseil.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

add_library(ringmend_shared SHARED
  $<TARGET_OBJECTS:ringmend_client> $<TARGET_OBJECTS:ringmend_embedded>)
set_target_properties(ringmend_shared PROPERTIES
  OUTPUT_NAME ringmend
  EXPORT_NAME ringmend
  SOVERSION ${PROJECT_VERSION}  # Releases are compatible in source, not as binaries.
  INSTALL_RPATH_USE_LINK_PATH ON)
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
