#include "server/bootstrap/interface.h"

#include <ifaddrs.h>
#include <net/if.h>

#include <algorithm>
#include <cerrno>
#include <memory>
#include <set>
#include <tuple>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "collectives/base/errors.h"
#include "collectives/base/fd.h"
#include "collectives/base/socket.h"
#include "server/bootstrap/environment.h"
#include "server/config/address.h"

namespace ringmend {
namespace {

constexpr char kGloo[] = "GLOO_SOCKET_IFNAME";
constexpr char kNccl[] = "NCCL_SOCKET_IFNAME";

struct Interface {
  std::string name;
  std::string host;
};

// One entry for each address that a peer could use, on the interfaces that are up.
absl::StatusOr<std::vector<Interface>> ListInterfaces() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) return absl::ErrnoToStatus(errno, "cannot list the interfaces");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, freeifaddrs);
  std::vector<Interface> interfaces;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr == nullptr || (entry->ifa_flags & IFF_UP) == 0) continue;
    if (entry->ifa_addr->sa_family != AF_INET && entry->ifa_addr->sa_family != AF_INET6) continue;
    std::string host = NumericHost(entry->ifa_addr);
    // A link-local address has a zone, which means nothing on another host.
    if (!absl::StrContains(host, '%')) interfaces.push_back({entry->ifa_name, std::move(host)});
  }
  return interfaces;
}

// Returns the interfaces that `filter` allows, the best first. It is a list of names, which for
// NCCL are prefixes unless it starts with "=", and are excluded if it starts with "^".
std::vector<Interface> Select(std::vector<Interface> interfaces, absl::string_view filter,
                              bool is_nccl) {
  const bool excludes = is_nccl && absl::ConsumePrefix(&filter, "^");
  const bool exact = !is_nccl || absl::ConsumePrefix(&filter, "=");
  const std::vector<absl::string_view> names = absl::StrSplit(filter, ',', absl::SkipWhitespace());
  const auto position = [&](const Interface& interface) {
    return std::ranges::find_if(names, [&](absl::string_view name) {
      name = absl::StripAsciiWhitespace(name);
      return exact ? interface.name == name : absl::StartsWith(interface.name, name);
    });
  };
  std::erase_if(interfaces,
                [&](const Interface& each) { return (position(each) != names.end()) == excludes; });
  std::ranges::stable_sort(interfaces, {}, [&](const Interface& each) {
    return std::tuple(IsLoopback(each.host), position(each), absl::StrContains(each.host, ':'));
  });
  return interfaces;
}

}  // namespace

absl::StatusOr<std::string> ChooseOwnHost(const std::string& usual, bool many_hosts) {
  const bool is_nccl = Variable(kGloo).empty();
  const char* variable = is_nccl ? kNccl : kGloo;
  const std::string filter = Variable(variable);
  if (filter.empty()) return usual;
  RINGMEND_ASSIGN(const std::vector<Interface> interfaces, ListInterfaces());
  const std::vector<Interface> allowed = Select(interfaces, filter, is_nccl);
  if (allowed.empty() || (many_hosts && IsLoopback(allowed.front().host))) {
    std::set<std::string> names;
    for (const Interface& interface : interfaces) names.insert(interface.name);
    return Invalid(variable, ": \"", absl::CHexEscape(filter.substr(0, 200)),
                   "\" matches no interface that other hosts can reach; those with an address are ",
                   absl::StrJoin(names, ", "));
  }
  const bool keeps = !IsLoopback(usual) && std::ranges::count(allowed, usual, &Interface::host) > 0;
  return keeps ? usual : allowed.front().host;
}

absl::StatusOr<std::vector<std::string>> ExternalAddresses() {
  RINGMEND_ASSIGN(const std::vector<Interface> interfaces, ListInterfaces());
  std::vector<std::string> hosts;
  for (const Interface& interface : interfaces) {
    if (!IsLoopback(interface.host)) hosts.push_back(interface.host);
  }
  // Only the default route leads to this address, which is reserved for documentation.
  const std::string on_default_route = SourceAddressFor("192.0.2.1");
  std::ranges::stable_partition(hosts, [&](const auto& host) { return host == on_default_route; });
  return hosts;
}

std::string SourceAddressFor(const std::string& numeric_host) {
  const absl::StatusOr<AddressList> found = GetAddressList(numeric_host, 1);
  if (!found.ok()) return "";
  const Fd probe(socket((*found)->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  if (connect(probe.get(), (*found)->ai_addr, (*found)->ai_addrlen) != 0) return "";
  return NumericHost(probe.get(), getsockname);
}

}  // namespace ringmend
