// TLS and mutual TLS, with certificates that the test makes.
#include <openssl/crypto.h>

#include <csignal>
#include <cstdlib>

#include "ringmend/v1/peer.grpc.pb.h"
#include "server/config/port.h"
#include "server/rpc/access.h"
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

class Certificates {
 public:
  // Signed by `authority`, or else by itself. It names loopback and the hosts of a Network.
  SettingTexts Make(
      const std::string& name, const std::string& authority = "",
      const std::string& hosts = "IP:127.0.0.1,IP:10.77.0.1,IP:10.77.0.2,IP:10.77.0.3") const {
    Command command = {"openssl",
                       "req",
                       "-x509",
                       "-newkey",
                       "ec",
                       "-pkeyopt",
                       "ec_paramgen_curve:P-256",
                       "-nodes",
                       "-subj",
                       "/CN=" + name,
                       "-addext",
                       "subjectAltName=" + hosts,
                       "-keyout",
                       dir_ / name + ".key",
                       "-out",
                       dir_ / name + ".pem"};
    SettingTexts texts = {{"tls-cert", dir_ / name + ".pem"}, {"tls-key", dir_ / name + ".key"}};
    if (!authority.empty()) {
      texts["tls-ca"] = dir_ / authority + ".pem";
      command = command + Command{"-CA", texts["tls-ca"], "-CAkey", dir_ / authority + ".key"};
    }
    EXPECT_TRUE(Succeeds(command));
    return texts;
  }

  SettingTexts Mutual() const {
    Make("ca");
    return Make("worker", "ca");
  }

 private:
  const TempDir dir_;
};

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

TEST(Tls, ThatIsMutualLetsInOnlyTheAuthoritysCertificates) {
  const Certificates certificates;
  SettingTexts texts = certificates.Mutual();
  texts["transport"] = "grpc";
  Cluster job({.ranks = 2, .hosting = Hosting::kMixed, .settings = texts});
  job.Start(kSteps);
  ASSERT_TRUE(job.AllPrint("paused"));
  SettingTexts stranger = certificates.Make("stranger");
  stranger["tls-ca"] = texts["tls-ca"];
  EXPECT_EQ(JoinRequest(certificates.Make("operator", "ca"), job.AddressOf(0)), grpc::OK);
  EXPECT_EQ(JoinRequest(stranger, job.AddressOf(0)), grpc::UNAVAILABLE);
  EXPECT_EQ(JoinRequest({{"tls-ca", texts["tls-ca"]}}, job.AddressOf(0)), grpc::UNAVAILABLE);
  EXPECT_EQ(JoinRequest({}, job.AddressOf(0)), grpc::UNAVAILABLE);
  EXPECT_TRUE(Resumes(job));
}

TEST(Tls, WithOneSharedCertificateLeavesAccessToTheToken) {
  const Certificates certificates;
  SettingTexts texts = certificates.Make("shared");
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
[[noreturn]] void ExitAfterUsingTls() {
  std::atexit([] { std::_Exit(OPENSSL_init_crypto(0, nullptr) == 1 ? 0 : 1); });
  {
    const Certificates certificates;
    const ReservedPort port = ReservedPort::Take().value();
    JoinRequest(certificates.Mutual(), absl::StrCat("127.0.0.1:", port.number()));
  }
  std::exit(2);
}

TEST(Tls, StaysUsableByGrpcsThreadsWhileTheProcessExits) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(ExitAfterUsingTls(), testing::ExitedWithCode(0), "");
}

TEST(Tls, ThatIsSetUpWronglyIsExplained) {
  const Certificates certificates;
  const SettingTexts good = certificates.Mutual();
  const SettingTexts elsewhere = certificates.Make("elsewhere", "ca", "DNS:elsewhere.test");
  const std::vector<std::pair<SettingTexts, std::string>> cases = {
      {{{"tls-key", elsewhere.at("tls-key")}}, "is tls-key the key of tls-cert"},
      {{{"tls-key", good.at("tls-cert")}}, "holds no private key"},
      {{{"tls-key", ""}}, "tls-key is not set"},
      {{{"transport", "tcp"}}, "in the clear"},
      {elsewhere, "does the certificate name this host"},
  };
  for (auto [texts, hint] : cases) {
    texts.insert(good.begin(), good.end());
    Cluster job({.ranks = 2, .hosting = Hosting::kEmbedded, .settings = texts});
    job.Start({"init"});
    EXPECT_TRUE(job.AllPrint(hint));
  }
}

using MessageSocket = NetworkTest;

TEST_F(MessageSocket, ShowsTensorsOnlyWithoutTls) {
  const Certificates certificates;
  const Network network(3);
  for (const SettingTexts& texts : {SettingTexts(), certificates.Mutual()}) {
    Process sniffer("sniffer", network.On(1) + Command{"python3", "-c", kSniffer});
    ASSERT_TRUE(sniffer.Prints("listening"));
    Cluster job({.ranks = 3, .hosting = Hosting::kMixed, .settings = texts, .network = &network});
    job.Start({"init", "allreduce shape=100000 forever"});
    ASSERT_TRUE(job.AllPrint("under way"));
    ASSERT_TRUE(sniffer.Prints("enough"));
    EXPECT_TRUE(texts.empty() ? sniffer.Prints("pattern") : sniffer.NeverPrinted("pattern"));
    job.trainer(1).Kill();
    EXPECT_TRUE(job.OthersLose(1));
  }
}

}  // namespace
}  // namespace ringmend::test
