// The `grpc` link.
#include <numeric>
#include <random>

#include "tests/control/job.h"

namespace ringmend::test {
namespace {

constexpr int kPatienceMs = 60'000;

void Await(Link& link, Interest interest) {
  std::optional<pollfd> fd = link.Arm(interest);
  EXPECT_TRUE(!fd || poll(&*fd, 1, kPatienceMs) == 1);
  link.Disarm();
}

std::vector<std::byte> Noise(size_t size) {
  std::vector<std::byte> bytes(size);
  std::minstd_rand random(size);
  for (std::byte& byte : bytes) byte = static_cast<std::byte>(random());
  return bytes;
}

// Writes `out` in pieces of all sizes, and reads until it has `wanted` bytes or the link breaks.
std::vector<std::byte> Exchange(Link& link, Bytes out, size_t wanted) {
  std::vector<std::byte> in(wanted);
  std::minstd_rand random(1);
  size_t got = 0;
  while (!out.empty() || got < wanted) {
    const bool broken = link.Broken();
    const size_t sent = link.Write(out.first(std::min(out.size(), size_t{1} << (random() % 22))));
    const size_t read = link.Read(MutableBytes(in).subspan(got));
    out = out.subspan(sent);
    got += read;
    if (sent + read > 0) continue;
    if (broken) break;
    Await(link, {.read = got < wanted, .write = !out.empty()});
  }
  in.resize(got);
  return in;
}

class GrpcLink : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_TRUE(job_.Form());
    ends_[0] = job_[0].control().Dial(job_[0].peers()[1], {.secret = job_[0].peers()[1].secret});
    ends_[1] = job_[1].NextLink();
    ASSERT_TRUE(ends_[1]);
  }

  void ExpectDeliveryAfterExit(int sender) {
    const std::vector<std::byte> bytes = Noise(3 << 20);
    Exchange(*ends_[sender], bytes, 0);
    ends_[sender].reset();
    job_.Stop(sender);
    EXPECT_TRUE(Exchange(*ends_[1 - sender], {}, bytes.size() + 1) == bytes);
  }

  Job job_{2};
  std::array<std::unique_ptr<Link>, 2> ends_;
};

TEST_F(GrpcLink, CarriesBytesBothWaysAtOnce) {
  const std::vector<std::byte> there = Noise(30'000'001);
  const std::vector<std::byte> back = Noise(9'000'003);
  auto other = std::async([&] { return Exchange(*ends_[1], back, there.size()); });
  EXPECT_TRUE(Exchange(*ends_[0], there, back.size()) == back);
  EXPECT_TRUE(other.get() == there);
}

TEST_F(GrpcLink, TakesOnlyAWindowForAReaderThatIsLate) {
  const std::vector<std::byte> bytes = Noise(1 << 20);
  size_t taken = 0;
  for (int i = 0; i < 100; ++i) taken += ends_[0]->Write(bytes);
  EXPECT_EQ(taken, 4 << 20);
  EXPECT_EQ(Exchange(*ends_[1], {}, taken).size(), taken);
  Await(*ends_[0], {.write = true});
  EXPECT_GT(ends_[0]->Write(bytes), 0);
}

TEST_F(GrpcLink, DeliversAfterTheDiallerHasExited) { ExpectDeliveryAfterExit(0); }
TEST_F(GrpcLink, DeliversAfterTheAcceptorHasExited) { ExpectDeliveryAfterExit(1); }

TEST_F(GrpcLink, BreaksWhenEitherWorkerStops) {
  job_.Stop(1);
  for (const std::unique_ptr<Link>& end : ends_) {
    Await(*end, {.read = true});
    EXPECT_TRUE(end->Broken());
  }
}

TEST_F(GrpcLink, NeedsTheSecret) {
  const std::unique_ptr<Link> link = job_[0].control().Dial(job_[0].peers()[1], {});
  Await(*link, {.read = true});
  EXPECT_TRUE(link->Broken());
}

}  // namespace
}  // namespace ringmend::test
