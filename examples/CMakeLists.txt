find_package(ZLIB REQUIRED)

add_executable(fashion_mnist
  fashion_mnist/dataset.cc fashion_mnist/model.cc fashion_mnist/train.cc)
target_link_libraries(fashion_mnist
  PRIVATE ringmend_embedded absl::flags absl::flags_parse ZLIB::ZLIB)
target_compile_options(fashion_mnist PRIVATE -O3)  # For the model's loops.
