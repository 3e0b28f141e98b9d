#include "server/config/address.h"

#include <arpa/inet.h>

#include <algorithm>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "collectives/base/errors.h"

namespace ringmend {
namespace {

constexpr size_t kLongestHost = 253;
constexpr int kHighestPort = 65535;

bool FitsHost(char character) {
  return absl::ascii_isalnum(character) || absl::StrContains(".-_:%", character);
}

}  // namespace

std::string Address::ToString() const {
  return absl::StrContains(host, ':') ? absl::StrCat("[", host, "]:", port)
                                      : absl::StrCat(host, ":", port);
}

absl::StatusOr<Address> ParseAddress(absl::string_view text) {
  const auto refuse = [text](absl::string_view why) {
    return absl::InvalidArgumentError(absl::StrCat(
        "\"", absl::CHexEscape(text.substr(0, kLongestHost)), "\" is not HOST:PORT: ", why));
  };
  const size_t colon = text.rfind(':');
  if (colon == absl::string_view::npos || absl::EndsWith(text, "]")) {
    return refuse("it has no port");
  }
  absl::string_view host = text.substr(0, colon);
  const absl::string_view digits = text.substr(colon + 1);
  if (absl::StrContains(host, '/')) return refuse("it is a URL or a path");
  if (absl::StartsWith(host, "[") && absl::EndsWith(host, "]")) {
    host = host.substr(1, host.size() - 2);
  } else if (absl::StrContains(host, ':')) {
    return refuse("an IPv6 address goes in brackets, as in [::1]:7400");
  }
  if (host.empty()) return refuse("it has no host");
  if (host.size() > kLongestHost || !std::all_of(host.begin(), host.end(), FitsHost)) {
    return refuse("the host is neither a name nor an IP address");
  }
  int port = 0;
  if (!absl::SimpleAtoi(digits, &port) || port < 1 || port > kHighestPort) {
    return refuse("the port must be a number from 1 to 65535");
  }
  return Address{absl::StrContains(host, '%') ? std::string(host) : absl::AsciiStrToLower(host),
                 port};
}

absl::StatusOr<Address> ParseHostOrAddress(absl::string_view text) {
  absl::StatusOr<Address> host = ParseAddress(absl::StrCat(text, ":1"));
  return host.ok() ? Address{host->host, 0} : ParseAddress(text);
}

bool IsNumeric(const std::string& host) {
  in_addr ignored{};
  return absl::StrContains(host, ':') || inet_pton(AF_INET, host.c_str(), &ignored) == 1;
}

bool IsWildcard(absl::string_view host) { return host == "0.0.0.0" || host == "::"; }

std::string WildcardFor(absl::string_view host) {
  return absl::StrContains(host, ':') ? "::" : "0.0.0.0";
}

absl::StatusOr<std::vector<std::string>> Resolve(const std::string& host) {
  RINGMEND_ASSIGN(const AddressList found, GetAddressList(host, 0));
  std::vector<std::string> numbers;
  for (const addrinfo* entry = found.get(); entry != nullptr; entry = entry->ai_next) {
    const std::string number = NumericHost(entry->ai_addr);
    if (std::ranges::count(numbers, number) == 0) numbers.push_back(number);
  }
  return numbers;
}

}  // namespace ringmend
