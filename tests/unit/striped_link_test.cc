#include "collectives/striped_link.h"

#include <future>
#include <random>
#include <vector>

#include "collectives/host/progress_engine.h"
#include "gtest/gtest.h"
#include "tests/unit/link_pair.h"

namespace ringmend::test {
namespace {

constexpr size_t kStreamCount = 3;

std::array<std::vector<std::unique_ptr<Link>>, 2> NewStreams(LinkKind kind) {
  std::array<std::vector<std::unique_ptr<Link>>, 2> ends;
  for (size_t i = 0; i < kStreamCount; ++i) {
    LinkPair pair = NewLinkPair(kind);
    for (const size_t end : {0, 1}) ends[end].push_back(std::move(pair[end]));
  }
  return ends;
}

LinkPair NewStripedPair(LinkKind kind) {
  auto [near, far] = NewStreams(kind);
  return {NewStripedLink(std::move(near)).value(), NewStripedLink(std::move(far)).value()};
}

std::vector<std::byte> SeededBytes(size_t size) {
  std::vector<std::byte> bytes(size);
  std::minstd_rand random(size);
  for (std::byte& byte : bytes) byte = static_cast<std::byte>(random());
  return bytes;
}

// Writes `out` while it receives `count` elements of 3 bytes, which straddle the stripes.
std::vector<std::byte> SendAndReceive(Link& link, Bytes out, size_t count) {
  Waiter waiter;
  ProgressEngine engine(waiter);
  std::vector<std::byte> in(3 * count);
  size_t sent = 0;
  size_t received = 0;
  SplitElement split{};
  const auto take = [&](const std::byte* data, size_t first, size_t taken) {
    std::copy_n(data, 3 * taken, in.data() + 3 * first);
  };
  const auto step = [&] {
    const bool all_sent = engine.Write({1, &link}, out, sent);
    return engine.Receive({1, &link}, 3, count, received, split, take) && all_sent;
  };
  EXPECT_EQ(engine.Run(step), absl::OkStatus());
  return in;
}

bool BecomesReady(Link& link, Interest interest, int milliseconds) {
  std::optional<pollfd> fd = link.Arm(interest);
  const bool ready = !fd || poll(&*fd, 1, milliseconds) == 1;
  link.Disarm();
  return ready;
}

TEST(StripedLink, CarriesBytesBothWaysAtOnce) {
  const std::vector<std::byte> there = SeededBytes(size_t{3} * 2'000'001);
  const std::vector<std::byte> back = SeededBytes(size_t{3} * 700'003);
  for (const LinkKind kind :
       {LinkKind::kTcp, LinkKind::kFragmenting, LinkKind::kTls, LinkKind::kFragmentingTls}) {
    const LinkPair pair = NewStripedPair(kind);
    auto other = std::async([&] { return SendAndReceive(*pair[1], back, there.size() / 3); });
    EXPECT_TRUE(SendAndReceive(*pair[0], there, back.size() / 3) == back);
    EXPECT_TRUE(other.get() == there);
  }
}

TEST(StripedLink, GivesEachStreamAnEqualShare) {
  auto [near, far] = NewStreams(LinkKind::kShm);
  const std::unique_ptr<Link> link = NewStripedLink(std::move(near)).value();
  std::vector<std::byte> bytes(2 * kStreamCount * kStripeBytes);
  ASSERT_EQ(link->Write(bytes), bytes.size());
  for (const std::unique_ptr<Link>& stream : far) EXPECT_EQ(stream->Read(bytes), 2 * kStripeBytes);
}

TEST(StripedLink, WakesForEitherOfTwoStreams) {
  for (const bool peer_writes : {false, true}) {
    const LinkPair pair = NewStripedPair(LinkKind::kShm);
    // After one stripe, the next byte to read is on the second stream. The first is the one that
    // fills up first.
    std::vector<std::byte> bytes(size_t{8} << 20);
    const MutableBytes stripe = MutableBytes(bytes).first(kStripeBytes);
    ASSERT_EQ(pair[1]->Write(stripe), kStripeBytes);
    ASSERT_EQ(pair[0]->Read(stripe), kStripeBytes);
    ASSERT_EQ(pair[0]->Write(bytes) % (kStreamCount * kStripeBytes), 0);

    pollfd fd = pair[0]->Arm({.read = true, .write = true}).value_or(pollfd{.fd = -1});
    EXPECT_EQ(poll(&fd, 1, 0), 0);
    ASSERT_GT(peer_writes ? pair[1]->Write(stripe) : pair[1]->Read(bytes), 0);
    EXPECT_EQ(poll(&fd, 1, 60'000), 1);
    pair[0]->Disarm();
  }
}

TEST(StripedLink, BreaksOnlyWhenItNeedsAStreamThatHasEnded) {
  auto [near, far] = NewStreams(LinkKind::kShm);
  Link& second = *near[1];
  const std::unique_ptr<Link> link = NewStripedLink(std::move(near)).value();
  std::vector<std::byte> stripe(kStripeBytes);
  ASSERT_EQ(link->Write(stripe), kStripeBytes);  // The next write would use the second stream.
  far[1].reset();
  ASSERT_TRUE(BecomesReady(second, {.read = true}, 60'000));
  ASSERT_TRUE(second.Broken());
  EXPECT_FALSE(link->Broken());
  EXPECT_FALSE(BecomesReady(*link, {.read = true}, 0));

  ASSERT_EQ(far[0]->Write(stripe), kStripeBytes);
  EXPECT_EQ(link->Read(stripe), kStripeBytes);
  EXPECT_TRUE(link->Broken());
}

}  // namespace
}  // namespace ringmend::test
