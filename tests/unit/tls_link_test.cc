// What TLS adds to the tcp link. The tests of links and of algorithms run over it too.
#include <netinet/in.h>
#include <openssl/ssl.h>

#include <future>
#include <vector>

#include "collectives/base/socket.h"
#include "collectives/tls/session.h"
#include "gmock/gmock.h"
#include "tests/unit/link_pair.h"

namespace ringmend::test {
namespace {

using testing::HasSubstr;

std::shared_ptr<const TlsContext> ContextOf(const TlsPem& pem) {
  return TlsContext::Create(pem).value();
}

Waiter::WaitCheck GiveUpAfterAMinute() {
  return [](absl::Duration waited) {
    return waited < absl::Minutes(1) ? absl::OkStatus() : absl::DeadlineExceededError("stuck");
  };
}

// A listener on loopback, which uses TLS unless `context` is null.
class TlsListener {
 public:
  explicit TlsListener(const std::shared_ptr<const TlsContext>& context) {
    TlsServer server{.on_refusal = [this](const std::string&, const absl::Status& cause) {
      std::call_once(refused_once_, [&] { refusal_.set_value(std::string(cause.message())); });
    }};
    if (context) server.context = [context] { return context; };
    const LinkSink sink = [this](const LinkHello&, std::unique_ptr<Link>) { ++admitted_; };
    listener_ = ListenTcp("127.0.0.1", kHello.secret, sink, server).value();
  }

  absl::Status Dial(std::shared_ptr<const TlsContext> context,
                    const std::string& host = "127.0.0.1") const {
    Waiter waiter(GiveUpAfterAMinute());
    return DialTcp({host, listener_.port, std::move(context)}, kHello, absl::Minutes(1), waiter)
        .status();
  }

  Fd Connect() const {
    Fd connection(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
    const sockaddr_in to{AF_INET, htons(listener_.port), {htonl(INADDR_LOOPBACK)}};
    EXPECT_EQ(connect(connection.get(), reinterpret_cast<const sockaddr*>(&to), sizeof to), 0);
    return connection;
  }

  // Waits for the cause of the first handshake that fails.
  std::string Refusal() {
    std::future<std::string> cause = refusal_.get_future();
    return cause.wait_for(std::chrono::minutes(1)) == std::future_status::ready ? cause.get() : "";
  }

  // Stops listening, and returns the number of links that were admitted.
  int Stop() {
    listener_.acceptor.reset();
    return admitted_;
  }

 private:
  static constexpr LinkHello kHello = {.secret = {4, 5, 6}};

  std::once_flag refused_once_;
  std::promise<std::string> refusal_;
  int admitted_ = 0;
  TcpListener listener_;
};

class TlsLink : public testing::Test {
 protected:
  // A certificate that another authority has issued, for a worker that trusts ours.
  TlsPem Foreign() const {
    TlsPem pem = IssuedBy(NewAuthority("another"));
    pem.ca = authority_.cert;
    return pem;
  }

  const TlsPem authority_ = NewAuthority();
  const TlsPem good_ = IssuedBy(authority_);
  const TlsPem expired_ = IssuedBy(authority_, {.lifetime = -absl::Hours(1)});
};

TEST_F(TlsLink, RefusesAListenersCertificateWithTheCause) {
  const std::vector<std::pair<TlsPem, std::string>> cases = {
      {IssuedBy(authority_, {.alternative_names = "IP:10.77.0.1"}), "does not name 127.0.0.1"},
      {expired_, "has expired"},
      {Foreign(), "is not from a trusted authority"},
  };
  for (const auto& [pem, cause] : cases) {
    TlsListener listener(ContextOf(pem));
    const absl::Status status = listener.Dial(ContextOf(good_));
    EXPECT_EQ(status.code(), absl::StatusCode::kUnauthenticated);
    EXPECT_THAT(status.ToString(), HasSubstr("its certificate " + cause));
    EXPECT_THAT(listener.Refusal(), HasSubstr("it refused this worker's certificate"));
    EXPECT_EQ(listener.Stop(), 0);
  }
}

TEST_F(TlsLink, RefusesADiallersCertificateAndBothEndsNameTheCause) {
  const std::vector<std::tuple<TlsPem, std::string, std::string>> cases = {
      {expired_, "its certificate has expired", "certificate expired"},
      {Foreign(), "its certificate is not from a trusted authority", "unknown ca"},
      {{.ca = authority_.cert}, "it has no certificate", "certificate required"},
  };
  for (const auto& [pem, cause, alert] : cases) {
    TlsListener listener(ContextOf(good_));
    const absl::Status status = listener.Dial(ContextOf(pem));
    EXPECT_THAT(status.ToString(), HasSubstr("it refused this worker's certificate"));
    EXPECT_THAT(status.ToString(), HasSubstr(alert));
    EXPECT_THAT(listener.Refusal(), HasSubstr(cause));
    EXPECT_EQ(listener.Stop(), 0);
  }
}

TEST_F(TlsLink, RefusesAPeerWithoutTlsEvenIfItHasTheSecret) {
  TlsListener encrypted(ContextOf(good_));
  EXPECT_FALSE(encrypted.Dial(nullptr).ok());
  EXPECT_THAT(encrypted.Refusal(), HasSubstr("it does not use TLS"));
  EXPECT_EQ(encrypted.Stop(), 0);

  TlsListener plain(nullptr);
  EXPECT_THAT(plain.Dial(ContextOf(good_)).ToString(), HasSubstr("does it use TLS?"));
  EXPECT_EQ(plain.Stop(), 0);
}

TEST_F(TlsLink, WithoutAnAuthorityTrustsOnlyItsOwnCertificate) {
  const TlsPem shared = SelfSigned();
  TlsListener listener(ContextOf(shared));
  EXPECT_EQ(listener.Dial(ContextOf(shared)), absl::OkStatus());
  EXPECT_THAT(listener.Dial(ContextOf(SelfSigned())).ToString(), HasSubstr("trusted authority"));
}

TEST_F(TlsLink, TrustsACertificateThatIsNoRoot) {
  TlsPem pem = good_;
  pem.ca.clear();
  TlsListener listener(ContextOf(pem));
  EXPECT_EQ(listener.Dial(ContextOf(pem)), absl::OkStatus());
  EXPECT_TRUE(absl::IsUnauthenticated(TlsListener(ContextOf(Foreign())).Dial(ContextOf(pem))));
}

TEST_F(TlsLink, MatchesNamesAsGrpcDoes) {
  const auto matches = [&](const std::string& names, const std::string& host) {
    const TlsPem pem = IssuedBy(authority_, {"n1.job.test", names});
    return ContextOf(pem)->VerifyOwnCertificate(host).ok();
  };
  EXPECT_TRUE(matches("DNS:n2.job.test", "N2.job.test."));
  EXPECT_TRUE(matches("DNS:*.job.test", "n2.job.test"));
  EXPECT_TRUE(matches("IP:fe80::1", "fe80::1%eth0"));
  EXPECT_TRUE(matches("", "n1.job.test"));
  EXPECT_TRUE(matches("DNS:10.77.0.1", "10.77.0.1"));
  EXPECT_FALSE(matches("DNS:*.77.0.1", "10.77.0.1"));
  EXPECT_FALSE(matches("IP:10.77.0.1", "n1.job.test"));
  EXPECT_FALSE(matches("DNS:n*.job.test", "n2.job.test"));
  EXPECT_FALSE(matches("DNS:*.job.test", "a.n2.job.test"));

  TlsListener by_name(ContextOf(IssuedBy(authority_, {.alternative_names = "DNS:localhost"})));
  EXPECT_EQ(by_name.Dial(ContextOf(good_), "localhost"), absl::OkStatus());
  TlsListener by_number(ContextOf(good_));
  EXPECT_THAT(by_number.Dial(ContextOf(good_), "localhost").ToString(),
              HasSubstr("does not name localhost"));
}

// The acceptor has no timer, so a link that had to wait for one of these would never open.
TEST_F(TlsLink, OpensBesideMoreStalledHandshakesThanTheAcceptorKeeps) {
  const std::shared_ptr<const TlsContext> context = ContextOf(good_);
  TlsListener listener(context);
  std::vector<Fd> stalled;
  for (int i = 0; i < 150; ++i) {
    const int socket = stalled.emplace_back(listener.Connect()).get();
    // One in three stays silent, one stops within its first record, and one after its first flight.
    constexpr std::array<uint8_t, 6> kStartOfRecord = {22, 3, 1, 0, 200, 1};
    if (i % 3 == 1) SendSome(socket, BytesIn(kStartOfRecord));
    if (i % 3 == 2) {
      const std::unique_ptr<SSL, decltype(&SSL_free)> client(SSL_new(context->get()), SSL_free);
      BIO* output = BIO_new_socket(socket, BIO_NOCLOSE);
      SSL_set_bio(client.get(), BIO_new(BIO_s_mem()), output);
      ASSERT_EQ(SSL_get_error(client.get(), SSL_connect(client.get())), SSL_ERROR_WANT_READ);
    }
    if (i % 30 == 29) {
      ASSERT_EQ(listener.Dial(context), absl::OkStatus());
    }
  }
  EXPECT_EQ(listener.Stop(), 5);
}

TEST_F(TlsLink, AnAbortEndsAHandshakeThatGetsNoAnswer) {
  const Fd silent(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  sockaddr_in address{AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof address;
  ASSERT_EQ(bind(silent.get(), reinterpret_cast<sockaddr*>(&address), size), 0);
  ASSERT_EQ(listen(silent.get(), 1), 0);
  ASSERT_EQ(getsockname(silent.get(), reinterpret_cast<sockaddr*>(&address), &size), 0);
  Waiter waiter(GiveUpAfterAMinute());
  auto link = std::async(std::launch::async, [&] {
    const TcpTarget target{"127.0.0.1", ntohs(address.sin_port), ContextOf(good_)};
    return DialTcp(target, {}, absl::Minutes(1), waiter).status();
  });
  const Fd connection(accept(silent.get(), nullptr, nullptr));
  char first = 0;
  ASSERT_EQ(read(connection.get(), &first, 1), 1);
  waiter.Abort(absl::UnavailableError("aborted"));
  EXPECT_EQ(link.get(), absl::UnavailableError("aborted"));
}

// Both ends of a session over a pair of sockets, after the handshake.
class TlsSessions : public testing::Test {
 protected:
  void SetUp() override {
    std::array<int, 2> ends{};
    ASSERT_EQ(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()), 0);
    sockets_ = {Fd(ends[0]), Fd(ends[1])};
    const std::shared_ptr<const TlsContext> context = ContextOf(UsualCertificate());
    client_ = TlsSession::Connect(*context, ends[0], "127.0.0.1");
    server_ = TlsSession::Accept(*context, ends[1]);
    ASSERT_FALSE(client_->Handshake());
    ASSERT_FALSE(server_->Handshake());
    ASSERT_TRUE(client_->Handshake());
    ASSERT_TRUE(server_->Handshake());
  }

  // Takes what the client has sent out of the server's socket.
  std::vector<std::byte> Intercept() {
    std::vector<std::byte> bytes(size_t{64} << 10);
    bytes.resize(ReceiveSome(sockets_[1].get(), bytes).value_or(0));
    return bytes;
  }
  void Deliver(Bytes bytes) { ASSERT_EQ(SendSome(sockets_[0].get(), bytes), bytes.size()); }

  std::array<Fd, 2> sockets_;
  std::unique_ptr<TlsSession> client_;
  std::unique_ptr<TlsSession> server_;
};

TEST_F(TlsSessions, CountAsSentOnlyWhatArrivesAfterTheSenderIsGone) {
  std::vector<std::byte> bytes(size_t{16} << 20, std::byte{7});
  const size_t sent = client_->Send(bytes).value();
  ASSERT_GT(sent, 0);
  ASSERT_LT(sent, bytes.size());
  client_.reset();
  sockets_[0] = Fd();
  size_t received = 0;
  for (size_t size = 1; size > 0; received += size) size = server_->Receive(bytes).value_or(0);
  EXPECT_GE(received, sent);
  EXPECT_EQ(server_->failure().code(), absl::StatusCode::kUnavailable);
}

TEST_F(TlsSessions, EndOnARecordThatWasAltered) {
  int value = 1;
  ASSERT_EQ(client_->Send(BytesIn(value)), sizeof value);
  std::vector<std::byte> record = Intercept();
  record.at(SSL3_RT_HEADER_LENGTH) ^= std::byte{1};
  Deliver(record);
  EXPECT_EQ(server_->Receive(WritableBytesIn(value)), std::nullopt);
  EXPECT_THAT(server_->failure().ToString(), HasSubstr("bad record mac"));
}

TEST_F(TlsSessions, UpdateTheirKeyAfterSoManyRecords) {
  client_->set_records_per_key(3);
  size_t usual_size = 0;
  for (int sent = 0; sent < 10; ++sent) {
    ASSERT_EQ(client_->Send(BytesIn(sent)), sizeof sent);
    const std::vector<std::byte> records = Intercept();
    if (sent == 0) usual_size = records.size();
    EXPECT_EQ(records.size() > usual_size, sent > 0 && sent % 3 == 0) << sent;
    Deliver(records);
    int received = -1;
    ASSERT_EQ(server_->Receive(WritableBytesIn(received)), sizeof received);
    EXPECT_EQ(received, sent);
  }
}

}  // namespace
}  // namespace ringmend::test
