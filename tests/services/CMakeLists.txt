# What a running worker offers to other programs: its gRPC services, TLS, status and metrics.
find_package(nlohmann_json CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cc)
ringmend_test(services_test
  SOURCES ${sources}
  LINK ringmend_test_support nlohmann_json::nlohmann_json OpenSSL::Crypto ringmend_worker
    ringmend_proto
  DEPENDS ringmend_cli test_trainer)
