#include "tests/support/network.h"

#include <sstream>

#include "absl/strings/str_cat.h"

namespace ringmend::test {
namespace {

Command Enter(const Process& holder) {
  return {"nsenter", "--target", absl::StrCat(holder.pid()),
          "--user",  "--net",    "--preserve-credentials"};
}

// Debian leaves sbin, where `ip` and `tc` are, out of an ordinary user's PATH.
Command Shell(const std::string& script) {
  return {"sh", "-ec", "PATH=$PATH:/usr/sbin:/sbin; " + script};
}

// A namespace lasts while a process is in it.
std::unique_ptr<Process> Hold(const std::string& name, const Command& unshare) {
  auto holder = std::make_unique<Process>(
      name, unshare + Shell("ip link set lo up; echo held; exec sleep infinity"));
  EXPECT_TRUE(holder->Prints("held"));
  return holder;
}

}  // namespace

bool Network::Possible() {
  return Succeeds({"unshare", "--map-root-user", "--net", "--mount", "true"});
}

Network::Network(int hosts) : switch_(Hold("switch", {"unshare", "--map-root-user", "--net"})) {
  EXPECT_TRUE(Succeeds(Enter(*switch_) + Shell("ip link add switch0 up type bridge")));
  for (int host = 0; host < hosts; ++host) {
    hosts_.push_back(
        Hold(absl::StrCat("host ", host), Enter(*switch_) + Command{"unshare", "--net"}));
    EXPECT_TRUE(
        Succeeds(Enter(*switch_) + Shell(absl::StrCat("ip link add port", host,
                                                      " up master switch0 type veth peer name eth0",
                                                      " netns ", hosts_.back()->pid()))));
    EXPECT_TRUE(Succeeds(On(host) + Shell(absl::StrCat("ip address add ", AddressOf(host),
                                                       "/24 dev eth0; ip link set eth0 up"))));
  }
}

std::string Network::AddressOf(int host) { return absl::StrCat("10.77.0.", host + 1); }

Command Network::On(int host) const { return Enter(*hosts_.at(host)); }

void Network::Drop(int from, int to) const {
  // Frames go to a hardware address that no one has.
  EXPECT_TRUE(
      Succeeds(On(from) + Shell(absl::StrCat("ip neighbour replace ", AddressOf(to),
                                             " lladdr 02:00:00:00:00:01 dev eth0 nud permanent"))));
}

void Network::FilterInSwitch(const std::string& sets, const std::string& rules) const {
  EXPECT_TRUE(Succeeds(Enter(*switch_) +
                       Shell(absl::StrCat("nft 'table bridge firewall { ", sets,
                                          "chain passing { type filter hook forward priority 0; ",
                                          rules, "}; }'"))));
}

// The kernel ends the outage, so it is no longer on a loaded machine.
void Network::DropEverythingFor(absl::Duration duration) const {
  FilterInSwitch(absl::StrCat("set down { type ether_type; flags timeout; elements = { ip timeout ",
                              absl::ToInt64Milliseconds(duration), "ms }; }; "),
                 "ether type @down drop; ");
}

void Network::DropOpenConnectionsOf(int host) const {
  Process sockets("ss", On(host) + Command{"ss", "-tnH", "state", "established"});
  EXPECT_TRUE(sockets.Exits(0));
  std::istringstream lines(sockets.Output());
  std::string rules;
  for (std::string queue, own, peer; lines >> queue >> queue >> own >> peer;) {
    const std::string one = own.substr(own.rfind(':') + 1);
    const std::string other = peer.substr(peer.rfind(':') + 1);
    absl::StrAppend(&rules, "tcp sport ", one, " tcp dport ", other, " drop; ", "tcp sport ", other,
                    " tcp dport ", one, " drop; ");
  }
  FilterInSwitch("", rules);
}

void Network::Configure(int host, const std::string& script) const {
  EXPECT_TRUE(Succeeds(On(host) + Shell(script)));
}

void Network::Throttle(int host, const std::string& rate) const {
  EXPECT_TRUE(Succeeds(On(host) + Shell(absl::StrCat("tc qdisc add dev eth0 root tbf rate ", rate,
                                                     " burst 128kb latency 200ms"))));
}

Command WithMounts(const std::string& mount) {
  return {"unshare", "--map-root-user", "--mount", "sh", "-ec", mount + "; exec \"$@\"", "sh"};
}

}  // namespace ringmend::test
