// A module for the hosts line of nsswitch.conf, like those for mDNS or LDAP. It resolves nssN.test
// to the address of host N in a test's Network.
#include <netdb.h>
#include <nss.h>

#include <array>
#include <cerrno>
#include <cstdint>
#include <new>
#include <string_view>

// NOLINTNEXTLINE(bugprone-reserved-identifier,readability-identifier-naming): glibc sets the name.
extern "C" nss_status _nss_ringmend_gethostbyname2_r(const char* name, int family, hostent* result,
                                                     char* buffer, size_t size, int* error,
                                                     int* host_error) {
  struct Answer {
    std::array<char*, 2> addresses;
    std::array<uint8_t, 4> address;
  };
  const std::string_view text = name;
  if (family != AF_INET || !text.starts_with("nss") || text.size() < 4 ||
      text.substr(4) != ".test" || size < sizeof(Answer)) {
    *error = ENOENT;
    *host_error = HOST_NOT_FOUND;
    return NSS_STATUS_NOTFOUND;
  }
  auto* answer = new (buffer) Answer{{}, {10, 77, 0, static_cast<uint8_t>(text[3] - '0' + 1)}};
  answer->addresses[0] = reinterpret_cast<char*>(answer->address.data());
  *result = {const_cast<char*>(name), &answer->addresses[1], AF_INET, 4, answer->addresses.data()};
  return NSS_STATUS_SUCCESS;
}
