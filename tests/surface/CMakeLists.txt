# headers.cc uses all of the released C++ interface. It only has to compile and link.
add_executable(surface_headers headers.cc)
target_compile_options(surface_headers PRIVATE -O0)
target_link_libraries(surface_headers PRIVATE ringmend::ringmend)
