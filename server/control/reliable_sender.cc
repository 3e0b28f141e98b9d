#include "server/control/reliable_sender.h"

#include "server/control/peer_codec.h"

namespace ringmend {
namespace {

// Each retry waits for a connection. A peer that fails them all is cut off, which probes report.
constexpr int kMostRetries = 8;
constexpr absl::Duration kProgressLimit = absl::Seconds(1);

}  // namespace

void ReliableSender::PostReliably(Rank to, const Envelope& envelope) {
  Send(directory_.Find(to), envelope, kMostRetries);
}

void ReliableSender::Send(const PeerInfo& to, const PeerMessage& message, int retries) {
  const auto request = std::make_shared<v1::PostRequest>();
  *request->mutable_from() = Pack(self_);
  *request->mutable_message() = Pack(message);
  {
    const MutexLock lock(mutex_);
    request->set_number(next_number_);
    in_flight_[next_number_++] = to.identity();
    request->set_oldest_number(in_flight_.begin()->first);
  }
  Attempt(to, request, retries, PeerClient::IfDown::kFail);
}

void ReliableSender::Attempt(const PeerInfo& to,
                             const std::shared_ptr<const v1::PostRequest>& request, int retries,
                             PeerClient::IfDown if_down) {
  const auto done = [=, this](const grpc::Status& status, const v1::PostResponse&) {
    if (!status.ok() && retries > 0 && !prober_.IsGone(to.identity())) {
      return Attempt(to, request, retries - 1, PeerClient::IfDown::kWait);
    }
    const MutexLock lock(mutex_);
    in_flight_.erase(request->number());
    delivered_.notify_all();
  };
  client_.Call(to.address, &PeerClient::Stub::AsyncPost, *request, limit_, done, if_down);
}

bool ReliableSender::Flush(absl::Duration limit) {
  const auto flushed = [this]() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return std::ranges::all_of(in_flight_,
                               [this](const auto& entry) { return prober_.IsGone(entry.second); });
  };
  const MutexLock lock(mutex_);
  return delivered_.wait_for(mutex_, absl::ToChronoNanoseconds(limit), flushed);
}

bool ReliableSender::IsNew(const v1::PostRequest& request) {
  const MutexLock lock(mutex_);
  auto& [oldest, numbers] = received_[Unpack(request.from())];
  oldest = std::max(oldest, request.oldest_number());
  numbers.erase(numbers.begin(), numbers.lower_bound(oldest));
  return request.number() >= oldest && numbers.insert(request.number()).second;
}

std::map<int, CallProgress> ReliableSender::Progress(GroupId group, const Members& members) {
  // Shared with the callbacks, which may run after this has returned.
  struct Replies {
    std::mutex mutex;
    std::condition_variable changed;
    size_t count = 0;
    std::map<int, CallProgress> progress;
  };
  const auto replies = std::make_shared<Replies>();
  v1::ProgressRequest request;
  request.set_group(static_cast<uint64_t>(group));
  size_t asked = 0;
  for (const int rank : members) {
    if (Rank{rank} == self_.rank) continue;
    ++asked;
    client_.Call(directory_.Find(Rank{rank}).address, &PeerClient::Stub::AsyncProgress, request,
                 kProgressLimit,
                 [replies, rank](const grpc::Status& status, const v1::ProgressResponse& response) {
                   const std::lock_guard lock(replies->mutex);
                   if (status.ok()) {
                     replies->progress[rank] = {Sequence{response.begun()},
                                                absl::Nanoseconds(response.pending_nanos()),
                                                response.pid(),
                                                response.host(),
                                                response.stack(),
                                                response.closed()};
                   }
                   ++replies->count;
                   replies->changed.notify_one();
                 });
  }
  std::unique_lock lock(replies->mutex);
  replies->changed.wait_for(lock, absl::ToChronoNanoseconds(kProgressLimit),
                            [&] { return replies->count == asked; });
  return replies->progress;
}

}  // namespace ringmend
