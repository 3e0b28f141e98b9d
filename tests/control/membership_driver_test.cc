// How the membership protocol's messages are encoded and posted.
#include "server/control/membership_driver.h"

#include <future>

#include "server/control/membership_codec.h"
#include "tests/control/job.h"

namespace ringmend::test {
namespace {

TEST(EncodeView, EncodesOneViewOnceForAllItsReceivers) {
  const auto first = std::make_shared<const View>(View{.epoch = Epoch{2}});
  const auto second = std::make_shared<const View>(View{.epoch = Epoch{3}});
  const std::shared_ptr<const std::string> bytes = EncodeView(first);
  EXPECT_EQ(EncodeView(first).get(), bytes.get());
  EXPECT_NE(*EncodeView(second), *bytes);
  EXPECT_EQ(*EncodeView(first), *bytes);
}

struct CallingMessenger : Messenger {
  void PostReliably(Rank /*to*/, const Envelope& /*envelope*/) override {}
  void PostOnce(const PeerInfo& /*to*/, const PeerMessage& /*message*/) override { on_post(); }
  std::map<int, CallProgress> Progress(GroupId /*group*/, const Members& /*members*/) override {
    return {};
  }

  std::function<void()> on_post;
};

TEST(MembershipDriver, PostsMessagesWithoutHoldingItsLock) {
  Job job(2, {{"on-failure", "continue"}});
  ASSERT_TRUE(job.Form());
  Node& node = job[1];
  const auto peers = std::make_shared<const std::vector<PeerInfo>>(node.peers());
  CallingMessenger messenger;
  MembershipDriver driver(
      node.settings(), node.prober(), messenger, peers->back(), peers,
      [](GroupId) { return false; }, [] {});
  std::vector<std::future<ViewPtr>> readers;
  messenger.on_post = [&] {
    readers.push_back(std::async(std::launch::async, [&] { return driver.view(); }));
    EXPECT_EQ(readers.back().wait_for(std::chrono::seconds(30)), std::future_status::ready);
  };
  driver.Leave({});
  EXPECT_FALSE(readers.empty());
}

}  // namespace
}  // namespace ringmend::test
