#include "tests/control/job.h"

#include <atomic>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "ringmend/outcome.h"

namespace ringmend::test {
namespace {

constexpr std::chrono::seconds kPatience(60);

std::string Show(const absl::Status& status) {
  return absl::StrCat(absl::StatusCodeToString(status.code()), " [",
                      absl::StrJoin(LostRanks(status), ","), "] ", status.message());
}

}  // namespace

testing::AssertionResult Says(const absl::Status& status, absl::StatusCode code,
                              const std::vector<std::string>& texts) {
  bool matches = status.code() == code;
  for (const std::string& text : texts) matches = matches && absl::StrContains(Show(status), text);
  return testing::AssertionResult(matches) << Show(status);
}

Node::Node(const SettingTexts& texts) : settings_(ParseSettings(texts).value()) {
  static std::atomic<uint8_t> lives = 0;
  const uint8_t life = ++lives;
  control_ = ControlPlane::Create(settings_,
                                  {.rank = Rank{settings_.rank},
                                   .incarnation = Incarnation{1000U + life},
                                   .address = settings_.peers[settings_.rank],
                                   .host = "here",
                                   .secret = {life}},
                                  *this);
  joining_ = std::async(std::launch::async, [this, status = control_->Serve({})] {
    return status.ok() ? control_->Join(waiter_) : absl::StatusOr<PeerTable>(status);
  });
}

Node::~Node() {
  waiter_.Abort(absl::CancelledError("the test is over"));
  joining_.wait();
  control_->Stop(nullptr);
}

std::vector<std::string> Node::Events(size_t count) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, kPatience, [&] { return events_.size() >= count; });
  return events_;
}

std::unique_ptr<Link> Node::NextLink() {
  std::unique_lock lock(mutex_);
  if (!changed_.wait_for(lock, kPatience, [&] { return !links_.empty(); })) return nullptr;
  std::unique_ptr<Link> link = std::move(links_.back());
  links_.pop_back();
  return link;
}

void Node::OnLost(const WorkerLoss& /*loss*/, const absl::Status& cause) { Record(Show(cause)); }

void Node::OnClosed(const PeerInfo& peer, const CloseNotice& notice) {
  std::string event = absl::StrCat(ToInt(peer.rank), notice.all ? " left" : " closed");
  for (const auto& [group, call] : notice.completed) {
    absl::StrAppend(&event, " ", static_cast<uint64_t>(group), ":", static_cast<uint64_t>(call));
  }
  Record(event);
}

void Node::OnGroupFailed(GroupId group, const absl::Status& cause) {
  Record(absl::StrCat("group ", static_cast<uint64_t>(group), ": ", Show(cause)));
}

void Node::OnMessage(Rank from, PeerMessage message) {
  Record(absl::StrCat(ToInt(from), " wrote ", std::get<Envelope>(message).body));
}

void Node::OnLink(const LinkHello& /*hello*/, std::unique_ptr<Link> link) {
  const std::lock_guard lock(mutex_);
  links_.push_back(std::move(link));
  changed_.notify_all();
}

void Node::Record(std::string event) {
  const std::lock_guard lock(mutex_);
  events_.push_back(std::move(event));
  changed_.notify_all();
}

Job::Job(int size, SettingTexts settings) : settings_(std::move(settings)), nodes_(size) {
  for (int rank = 0; rank <= size; ++rank) ports_.push_back(ReservedPort::Take().value());
  for (int rank = 0; rank < size; ++rank) settings_["peers"] += AddressOf(rank) + ",";
  settings_.insert({{"token", "right"}, {"join-timeout", "60s"}, {"failure-timeout", "20s"}});
}

std::unique_ptr<Node> Job::Make(int rank, SettingTexts changes) const {
  changes.insert(settings_.begin(), settings_.end());
  changes["rank"] = absl::StrCat(rank);
  std::erase_if(changes, [](const auto& entry) { return entry.second.empty(); });
  return std::make_unique<Node>(changes);
}

Node& Job::Start(int rank, const SettingTexts& changes) {
  Stop(rank);
  nodes_[rank] = Make(rank, changes);
  return *nodes_[rank];
}

testing::AssertionResult Job::Form() {
  for (int rank = static_cast<int>(nodes_.size()) - 1; rank >= 0; --rank) {
    if (!nodes_[rank]) Start(rank);
  }
  for (const std::unique_ptr<Node>& node : nodes_) {
    if (!node->Joined().ok()) return testing::AssertionFailure() << node->Joined();
  }
  return testing::AssertionSuccess();
}

std::string Job::AddressOf(int rank) const {
  return absl::StrCat("127.0.0.1:", ports_[rank].number());
}

}  // namespace ringmend::test
