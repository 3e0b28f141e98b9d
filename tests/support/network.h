// Several hosts on one machine.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "tests/support/process.h"

namespace ringmend::test {

// Hosts in network namespaces of their own, joined by a switch, with no route to anywhere else.
// The namespaces have no names and need no root, and they vanish with their processes.
class Network {
 public:
  // Whether this machine lets a process make such namespaces. Many containers do not.
  static bool Possible();

  explicit Network(int hosts);

  static std::string AddressOf(int host);  // 10.77.0.1 for host 0.

  // Put before a command, this runs it on `host`, under the same pid.
  Command On(int host) const;
  pid_t PidOf(int host) const { return hosts_.at(host)->pid(); }  // A process that is on it.

  // From now on, packets in that one direction vanish without an error.
  void Drop(int from, int to) const;

  // Returns at once. No packet passes the switch until `duration` is over.
  void DropEverythingFor(absl::Duration duration) const;
  // Acts like a firewall that has forgotten the TCP connections that `host` has now. New ones pass.
  void DropOpenConnectionsOf(int host) const;

  // Runs a shell script on `host`, which may use `ip` and `nft`.
  void Configure(int host, const std::string& script) const;

  // Slows what `host` sends to a rate such as "20mbit", with a long queue.
  void Throttle(int host, const std::string& rate) const;

 private:
  void FilterInSwitch(const std::string& sets, const std::string& rules) const;

  std::unique_ptr<Process> switch_;
  std::vector<std::unique_ptr<Process>> hosts_;
};

// The fixture of tests that need a Network or mounts of their own.
class NetworkTest : public testing::Test {
 protected:
  void SetUp() override {
    if (!Network::Possible()) GTEST_SKIP() << "this machine allows no user namespaces";
  }
};

// Put before a command, this runs it with mounts of its own, made by the shell command `mount`.
Command WithMounts(const std::string& mount);

}  // namespace ringmend::test
