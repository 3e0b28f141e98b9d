// TLS and mutual TLS, with certificates that the test makes.
#include <openssl/crypto.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <thread>

#include "absl/strings/match.h"
#include "ringmend/v1/peer.grpc.pb.h"
#include "server/config/port.h"
#include "server/rpc/access.h"
#include "tests/support/certificates.h"
#include "tests/support/cluster.h"

namespace ringmend::test {
namespace {

const Command kSteps = {"init", "allreduce shape=500000", "broadcast shape=500000", "pause"};

// Prints "pattern" for each packet that repeats one small whole float32, as the trainer's data
// does.
constexpr char kSniffer[] = R"(
import socket, struct
tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
patterns = [struct.pack("<f", value) * 16 for value in range(1, 64)]
print("listening", flush=True)
total = 0
while total < 1 << 20:
    packet = tap.recv(1 << 17)
    total += len(packet)
    if any(pattern in packet for pattern in patterns):
        print("pattern", flush=True)
print("enough", flush=True)
)";

class Tls : public testing::Test {
 protected:
  SettingTexts Files(const TlsPem& pem) { return WriteTlsFiles(pem, dir_ / UniqueName()); }

  const TlsPem authority_ = NewAuthority();
  const TempDir dir_;
};

Environment AsVariables(const SettingTexts& texts) {
  Environment variables;
  for (const auto& [name, text] : texts) variables[VariableOf(name)] = text;
  return variables;
}

grpc::StatusCode JoinRequest(const SettingTexts& texts, const std::string& address) {
  const Settings settings = ParseCallerSettings(texts).value();
  grpc::ClientContext context;
  Sign(settings, context);
  context.set_deadline(absl::ToChronoTime(absl::Now() + kPatience));
  v1::ProgressResponse response;
  return v1::Peer::NewStub(MakeChannel(settings, address))
      ->Progress(&context, {}, &response)
      .error_code();
}

testing::AssertionResult Resumes(Cluster& job) {
  for (int rank = 0; rank < job.size(); ++rank) job.trainer(rank).Signal(SIGUSR1);
  return job.Finishes();
}

TEST_F(Tls, ThatIsMutualLetsInOnlyTheAuthoritysCertificates) {
  SettingTexts texts = Files(IssuedBy(authority_));
  texts["transport"] = "grpc";
  Cluster job({.ranks = 2, .hosting = Hosting::kMixed, .settings = texts});
  job.Start(kSteps);
  ASSERT_TRUE(job.AllPrint("paused"));
  SettingTexts stranger = Files(SelfSigned());
  stranger["tls-ca"] = texts["tls-ca"];
  EXPECT_EQ(JoinRequest(Files(IssuedBy(authority_)), job.AddressOf(0)), grpc::OK);
  EXPECT_EQ(JoinRequest(stranger, job.AddressOf(0)), grpc::UNAVAILABLE);
  EXPECT_EQ(JoinRequest({{"tls-ca", texts["tls-ca"]}}, job.AddressOf(0)), grpc::UNAVAILABLE);
  EXPECT_EQ(JoinRequest({}, job.AddressOf(0)), grpc::UNAVAILABLE);
  EXPECT_TRUE(Resumes(job));
}

TEST_F(Tls, WithOneSharedCertificateLeavesAccessToTheToken) {
  SettingTexts texts = Files(SelfSigned());
  texts["token"] = "right";
  Cluster job({.ranks = 2, .hosting = Hosting::kEmbedded, .settings = texts});
  job.Start(kSteps);
  ASSERT_TRUE(job.AllPrint("paused"));
  EXPECT_EQ(JoinRequest({{"tls-ca", texts["tls-cert"]}, {"token", "right"}}, job.AddressOf(0)),
            grpc::OK);
  EXPECT_EQ(JoinRequest({{"tls-ca", texts["tls-cert"]}}, job.AddressOf(0)), grpc::UNAUTHENTICATED);
  EXPECT_TRUE(Resumes(job));
}

// Exits with 0 if OpenSSL still works after the exit handlers that a TLS channel has registered.
[[noreturn]] void ExitAfterUsingTls(const SettingTexts& texts) {
  std::atexit([] { std::_Exit(OPENSSL_init_crypto(0, nullptr) == 1 ? 0 : 1); });
  JoinRequest(texts, absl::StrCat("127.0.0.1:", ReservedPort::Take().value().number()));
  std::exit(2);
}

// The child of a death test runs the test from its start, and must be the first to use OpenSSL. So
// only the parent makes certificates, and the child finds them through its environment.
SettingTexts FilesForDeathTest() {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  constexpr char kVariable[] = "TLS_TEST_FILES";
  if (std::getenv(kVariable) == nullptr) {
    static const TempDir kDir;
    WriteTlsFiles(SelfSigned(), kDir / "own");
    setenv(kVariable, (kDir / "own").c_str(), 1);
  }
  const std::string prefix = std::getenv(kVariable);
  return {{"tls-cert", prefix + ".pem"}, {"tls-key", prefix + ".key"}};
}

TEST(TlsAtExit, StaysUsableByGrpcsThreads) {
  const SettingTexts texts = FilesForDeathTest();
  EXPECT_EXIT(ExitAfterUsingTls(texts), testing::ExitedWithCode(0), "");
}

// Uses OpenSSL first, as Python's hashlib does, and exits while another thread makes TLS calls. The
// exit handler that runs after OpenSSL's waits until that thread has made a few more.
[[noreturn]] void ExitWhileUsingTls(SettingTexts texts) {
  static std::atomic<int> calls = 0;
  const auto await_calls = [] {
    const int before = calls;
    if (Eventually([&] { return calls > before + 5; })) std::fputs("calls went on\n", stderr);
  };
  std::atexit(await_calls);
  OPENSSL_init_crypto(OPENSSL_INIT_LOAD_CONFIG, nullptr);

  const ReservedPort port = ReservedPort::Take().value();
  const std::string address = texts["peers"] = absl::StrCat("127.0.0.1:", port.number());
  texts["rank"] = "0";
  const Settings settings = ParseSettings(texts).value();
  v1::Peer::Service unimplemented;
  grpc::ServerBuilder builder;
  builder.RegisterService(&unimplemented);
  std::unique_ptr<grpc::Server> server;
  const std::unique_ptr<TcpAcceptor> acceptor = Bind(settings).value();
  if (!StartServer(settings, builder, *acceptor, server).ok()) std::_Exit(1);
  const std::thread caller([&] {
    for (int i = 0; i < 1'000'000; ++i, ++calls) {
      grpc::ClientContext context;
      context.set_deadline(DeadlineIn(absl::Seconds(1)));
      v1::ProgressResponse response;
      v1::Peer::NewStub(MakeChannel(settings, address))->Progress(&context, {}, &response);
    }
  });
  await_calls();
  std::exit(7);
}

TEST(TlsAtExit, IsNotFreedUnderGrpcsThreadsIfTheProgramUsedOpenSslFirst) {
  const SettingTexts texts = FilesForDeathTest();
  EXPECT_EXIT(ExitWhileUsingTls(texts), testing::ExitedWithCode(7), "calls went on.*calls went on");
}

TEST_F(Tls, ThatIsSetUpWronglyIsExplained) {
  const TlsPem pem = IssuedBy(authority_);
  const SettingTexts good = Files(pem);
  std::string damaged = pem.cert;
  damaged.erase(100, 40);
  const std::vector<std::pair<SettingTexts, std::string>> cases = {
      {Files({.key = SelfSigned().key}), "is tls-key the key of tls-cert"},
      {{{"tls-key", good.at("tls-cert")}}, "holds no private key"},
      {{{"tls-key", ""}}, "tls-key is not set"},
      {Files(IssuedBy(authority_, {.alternative_names = "DNS:elsewhere.test"})),
       "the certificate in tls-cert does not name 127.0.0.1"},
      {Files({.cert = damaged}), "tls-cert: OpenSSL cannot use it"},
      {Files({.ca = pem.ca + damaged}), "tls-ca: OpenSSL cannot use it"},
  };
  for (auto [texts, hint] : cases) {
    texts.insert(good.begin(), good.end());
    Cluster job({.ranks = 2, .hosting = Hosting::kEmbedded, .settings = texts});
    job.Start({"init"});
    EXPECT_TRUE(job.AllPrint(hint));
  }
}

TEST_F(Tls, RefusesAWorkerAndNamesTheCause) {
  struct Case {
    TlsPem pem;  // Of rank 1.
    std::string on_peer;
    std::string on_itself;
  };
  TlsPem foreign = IssuedBy(NewAuthority("another"));
  foreign.ca = authority_.cert;
  const std::vector<Case> cases = {
      {IssuedBy(authority_, {.lifetime = -absl::Hours(1)}), "its certificate has expired",
       "the certificate in tls-cert has expired"},
      {foreign, "its certificate is not from a trusted authority",
       "the certificate in tls-cert is not from a trusted authority"},
      {{}, "it does not use TLS", "it uses TLS, and no tls setting is given here"},
  };
  const Environment good = AsVariables(Files(IssuedBy(authority_)));
  for (const auto& [pem, on_peer, on_itself] : cases) {
    Cluster job({.ranks = 2, .hosting = Hosting::kEmbedded, .settings = kNoVerdictOnSilence});
    Process& refused = job.StartTrainer(1, {Trainer(), "init"}, AsVariables(Files(pem)));
    const auto names_cause = [&](const Command& command) {
      Process tool("tool", command, good);
      return tool.Wait() == 1 && absl::StrContains(tool.Output(), on_peer);
    };
    EXPECT_TRUE(Eventually([&] { return names_cause({Cli(), "status", job.AddressOf(1)}); }));
    EXPECT_TRUE(names_cause({Cli(), "doctor", "--peers", job.AddressOf(1)}));
    EXPECT_TRUE(job.StartTrainer(0, {Trainer(), "init"}, good).Prints(on_peer));
    EXPECT_TRUE(refused.Prints(on_itself));
    EXPECT_TRUE(job.trainer(0).NeverPrinted("done: init"));
  }
}

// A worker with peers does not start with such a certificate.
TEST_F(Tls, ACallerRefusesAWrongNameAndSaysSo) {
  const SettingTexts texts = Files(IssuedBy(authority_, {.alternative_names = "DNS:n1.test"}));
  Cluster job({.ranks = 1, .hosting = Hosting::kEmbedded, .settings = texts});
  job.Start({"init", "pause"});
  ASSERT_TRUE(job.AllPrint("paused"));
  Process status("status", {Cli(), "status", job.AddressOf(0)}, AsVariables(texts));
  EXPECT_TRUE(status.Prints("its certificate does not name 127.0.0.1"));
  EXPECT_TRUE(status.Exits(1));
}

TEST_F(Tls, KeepsTheLastGoodFilesUntilARenewalIsWhole) {
  const SettingTexts texts = WriteTlsFiles(SelfSigned(), dir_ / "job");
  const SettingTexts trusts_old = Files({.ca = ReadFile(texts.at("tls-cert"))});
  const TlsPem renewed = SelfSigned();
  const SettingTexts trusts_new = Files({.ca = renewed.cert});
  Cluster job({.ranks = 1, .settings = texts});
  Process& daemon = job.StartDaemon(0);
  const auto accepts = [&](const SettingTexts& caller) {
    return JoinRequest(caller, job.AddressOf(0)) == grpc::OK;
  };
  ASSERT_TRUE(Eventually([&] { return accepts(trusts_old); }));

  std::filesystem::remove(texts.at("tls-key"));
  EXPECT_TRUE(daemon.Prints("keeping the earlier TLS files: cannot read"));
  EXPECT_TRUE(accepts(trusts_old));
  WriteTlsFiles(SelfSigned({.lifetime = -absl::Hours(1)}), dir_ / "job");
  EXPECT_TRUE(
      daemon.Prints("keeping the earlier TLS files: the certificate in tls-cert has expired"));
  EXPECT_TRUE(accepts(trusts_old));
  WriteFile(texts.at("tls-key"), renewed.key);
  EXPECT_TRUE(daemon.Prints("is tls-key the key of tls-cert?"));
  EXPECT_TRUE(accepts(trusts_old));
  WriteFile(texts.at("tls-cert"), renewed.cert);
  EXPECT_TRUE(daemon.Prints("the TLS files have changed"));
  EXPECT_TRUE(accepts(trusts_new));
  EXPECT_FALSE(accepts(trusts_old));

  // A trainer that comes now reads other contents than its daemon first did.
  job.StartTrainer(0, {Trainer(), "init", "allreduce"});
  EXPECT_TRUE(job.Finishes());
}

class TlsBetweenHosts : public NetworkTest {
 protected:
  // Checks what `status` shows of rank 0's link to `peer`.
  static void ExpectLink(const Network& network, Cluster& job, int peer, const std::string& link,
                         bool encrypted) {
    const Command status = network.On(0) + Command{Cli(), "status", job.AddressOf(0)};
    Process json("status", status + Command{"--json"}, job.VariablesOf(0));
    ASSERT_TRUE(json.Exits(0));
    const nlohmann::json members = nlohmann::json::parse(json.Output())["members"];
    EXPECT_EQ(members[0]["encrypted"], nullptr);
    EXPECT_EQ(members[peer]["link"], link);
    EXPECT_EQ(members[peer]["encrypted"], encrypted);
    Process table("status", status, job.VariablesOf(0));
    EXPECT_TRUE(table.Prints("  " + link + (encrypted ? "+tls\n" : "\n")));
  }

  const TempDir dir_;
  const SettingTexts tls_ = WriteTlsFiles(UsualCertificate(), dir_ / "job");
};

TEST_F(TlsBetweenHosts, HidesTensorsFromACaptureOfTheTcpLink) {
  const Network network(3);
  for (const SettingTexts& texts : {SettingTexts(), tls_}) {
    Process sniffer("sniffer", network.On(1) + Command{"python3", "-c", kSniffer});
    ASSERT_TRUE(sniffer.Prints("listening"));
    Cluster job({.ranks = 3, .hosting = Hosting::kMixed, .settings = texts, .network = &network});
    job.Start({"init", "allreduce shape=100000 forever"});
    ASSERT_TRUE(job.AllPrint("under way"));
    ASSERT_TRUE(sniffer.Prints("enough"));
    EXPECT_TRUE(texts.empty() ? sniffer.Prints("pattern") : sniffer.NeverPrinted("pattern"));
    ExpectLink(network, job, 1, "tcp", !texts.empty());
    job.trainer(1).Kill();
    EXPECT_TRUE(job.OthersLose(1));
  }
}

TEST_F(TlsBetweenHosts, FallsBackOnGrpcWhereTheTcpPortIsBlocked) {
  const Network network(2);
  Cluster job({.ranks = 3,
               .hosting = Hosting::kEmbedded,
               .settings = tls_,
               .network = &network,
               .placement = {0, 0, 1}});
  network.Configure(
      1, absl::StrCat("nft 'add table inet wall; add chain inet wall input { type filter hook "
                      "input priority 0; }; add rule inet wall input tcp flags syn tcp dport != ",
                      job.PortOf(2), " reject with tcp reset'"));
  job.Start(kSteps);
  ASSERT_TRUE(job.AllPrint("paused"));
  EXPECT_TRUE(job.trainer(0).Prints("falling back to grpc"));
  ExpectLink(network, job, 1, "shm", false);
  ExpectLink(network, job, 2, "grpc", true);
  EXPECT_TRUE(Resumes(job));
}

}  // namespace
}  // namespace ringmend::test
