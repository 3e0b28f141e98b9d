add_library(exhaustion_shim MODULE shim.cc)
set_target_properties(exhaustion_shim PROPERTIES
  PREFIX "" LIBRARY_OUTPUT_DIRECTORY ${CMAKE_RUNTIME_OUTPUT_DIRECTORY})
target_link_libraries(exhaustion_shim PRIVATE ${CMAKE_DL_LIBS})

add_executable(exhaustion_trainer trainer.cc)
target_link_libraries(exhaustion_trainer PRIVATE ringmend_embedded)

ringmend_test(exhaustion_test SOURCES exhaustion_test.cc
  LINK ringmend_test_support ringmend_worker
  DEPENDS exhaustion_shim exhaustion_trainer ringmend_cli)
