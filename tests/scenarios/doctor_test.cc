// `ringmend doctor`, on hosts that have no way out of their own network.
#include <grpcpp/server.h>

#include <csignal>

#include "ringmend/v1/status.grpc.pb.h"
#include "server/rpc/access.h"
#include "tests/support/certificates.h"
#include "tests/support/cluster.h"

namespace ringmend::test {
namespace {

class Doctor : public NetworkTest {
 protected:
  // Runs it on host 0 of two.
  void Expect(int code, const Command& flags, const Command& texts, const Command& wrapper = {}) {
    WriteFile(dir_ / "hosts", "127.0.1.1 myself\n");
    Process doctor("doctor", network().On(0) +
                                 WithMounts("mount --bind " + dir_ / "hosts" + " /etc/hosts") +
                                 wrapper + Command{Cli(), "doctor"} + flags);
    EXPECT_TRUE(doctor.Exits(code));
    for (const std::string& text : texts) EXPECT_TRUE(doctor.Prints(text));
  }
  const Network& network() { return network_ ? *network_ : network_.emplace(2); }

  const TempDir dir_;
  std::optional<Network> network_;
};

TEST_F(Doctor, ChecksTheHostWhenThereIsNoJob) {
  Expect(0, {}, {"ok       version: Ringmend 0.", "ok       shared memory", "gpu: ", "--cluster"});
  Expect(1, {}, {"PROBLEM  shared memory", "ulimit"},
         {"sh", "-c", "trap '' XFSZ; ulimit -f 100; exec \"$@\"", "sh"});
}

TEST_F(Doctor, NotesAMisspeltVariable) {
  Expect(0, {}, {"note     variables: RINGMEND_TIMOUT is set"}, {"env", "RINGMEND_TIMOUT=5s"});
}

TEST_F(Doctor, PassesASoundCluster) {
  WriteFile(dir_ / "cluster", "10.77.0.1 slots=2\n10.77.0.2\n");
  Expect(0, {"--cluster", dir_ / "cluster", "--rank", "1", "--insecure"},
         {"3 ranks", "can listen on 10.77.0.1:7401", "ranks 0, 1, 2", "the port is free"});
}

TEST_F(Doctor, NamesEachMistakeAndItsFix) {
  const Command first = {"--rank", "0", "--insecure", "--peers"};
  Expect(1, first + Command{"10.77.0.1:7400,absent.test:7400"},
         {"PROBLEM  rank 1 (absent.test:7400): the name does not resolve", "fix: correct it"});
  Expect(1, first + Command{"myself:7400,10.77.0.2:7400"}, {"127.0.1.1", "/etc/hosts"});
  Expect(1, first + Command{"myself:7400,127.0.1.1:7400"},
         {"PROBLEM  rank 1 (127.0.1.1:7400): it is 127.0.1.1:7400, and so is rank 0", "own port"});
  Expect(1, first + Command{"10.77.0.2:7400"}, {"not an address of this host"});
  Expect(1, {"--rank", "0", "--peers", "10.77.0.1:7400"}, {"PROBLEM  own address", "token"});
  Expect(1, {"--timeout", "soon"}, {"PROBLEM  settings: timeout"});
  WriteFile(dir_ / "cluster", "a\na\n");
  Expect(1, {"--cluster", dir_ / "cluster"}, {"PROBLEM  job", "line 1 and line 2"});
  network().Drop(0, 1);
  Expect(1, first + Command{"10.77.0.1:7400,10.77.0.2:7400"},
         {"PROBLEM  rank 1 (10.77.0.2:7400): no answer", "firewall"});
}

TEST_F(Doctor, VisitsARunningJobWithoutHarm) {
  Cluster job({.ranks = 2, .settings = {{"token", "a token"}}, .network = &network()});
  job.Start({"init", "pause", "allreduce"});
  ASSERT_TRUE(job.AllPrint("paused"));
  const Command peers = {"--peers", job.SettingsOf(0).at("peers")};
  Expect(0, peers, {"ok       ranks 0, 1", "is running"}, {"env", "RINGMEND_TOKEN=a token"});
  Expect(1, peers, {"PROBLEM  ranks 0, 1", "token"});
  for (const int rank : {0, 1}) job.trainer(rank).Signal(SIGUSR1);
  EXPECT_TRUE(job.Finishes());
}

TEST_F(Doctor, ChecksTheCertificateAndWarnsBeforeItExpires) {
  const auto expect = [&](int code, const TlsPem& pem, const std::string& text) {
    Command flags = {"--rank", "0", "--peers", "10.77.0.1:7400"};
    for (const auto& [name, path] : WriteTlsFiles(pem, dir_ / "own")) {
      flags = flags + Command{"--" + name, path};
    }
    Expect(code, flags, {text});
  };
  const TlsPem authority = NewAuthority();
  const std::string warning = "note     tls: the certificate or its authority's expires soon, at 2";
  const std::string problem = "PROBLEM  tls: the certificate in tls-cert ";
  expect(0, IssuedBy(authority), "ok       tls: the certificate is valid until 2");
  expect(0, IssuedBy(authority, {.lifetime = absl::Hours(13 * 24)}), warning);
  expect(0, IssuedBy(SelfSigned({"brief", "", absl::Hours(1)})), warning);
  expect(1, IssuedBy(authority, {.lifetime = -absl::Hours(1)}), problem + "has expired");
  expect(1, IssuedBy(authority, {.alternative_names = "DNS:n1"}),
         problem + "does not name 10.77.0.1");
}

class OlderWorker final : public v1::Inspection::Service {
  grpc::Status Status(grpc::ServerContext* /*context*/, const v1::StatusRequest* /*request*/,
                      v1::StatusResponse* response) override {
    response->set_release("0.0.1");
    return grpc::Status::OK;
  }
};

TEST(Releases, ThatDifferAreFoundByTheDoctor) {
  const Cluster unstarted({.ranks = 1});
  OlderWorker worker;
  grpc::ServerBuilder builder;
  const Settings settings = {.listen = unstarted.AddressOf(0)};
  std::unique_ptr<grpc::Server> server;
  const std::unique_ptr<TcpAcceptor> acceptor = Bind(settings).value();
  builder.RegisterService(&worker);
  ASSERT_EQ(StartServer(settings, builder, *acceptor, server), absl::OkStatus());
  Process doctor("doctor", {Cli(), "doctor", "--peers", unstarted.AddressOf(0)});
  EXPECT_TRUE(doctor.Prints("a worker of Ringmend 0.0.1 is running"));
  EXPECT_TRUE(doctor.Exits(1));
}

}  // namespace
}  // namespace ringmend::test
