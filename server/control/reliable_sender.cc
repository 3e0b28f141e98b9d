#include "server/control/reliable_sender.h"

#include <algorithm>

#include "server/control/peer_codec.h"

namespace ringmend {
namespace {

// Each waits for a connection, so a peer that fails them all is cut off, and the probes say so.
constexpr int kMostRetries = 8;

}  // namespace

void ReliableSender::Send(const PeerInfo& to, std::string letter, Effort effort) {
  const auto request = std::make_shared<v1::PostRequest>();
  *request->mutable_from() = Pack(self_);
  request->set_letter(std::move(letter));
  {
    const std::lock_guard lock(mutex_);
    request->set_number(next_number_);
    addressees_[next_number_++] = IdentityOf(to);
    request->set_oldest_number(addressees_.begin()->first);
  }
  Try(to, request, effort == Effort::kInsist ? kMostRetries : 0, PeerClient::IfDown::kFail);
}

void ReliableSender::Try(const PeerInfo& to, const std::shared_ptr<const v1::PostRequest>& request,
                         int tries_left, PeerClient::IfDown if_down) {
  const auto then = [=, this](const grpc::Status& status, const v1::PostResponse&) {
    if (!status.ok() && tries_left > 0 && !is_gone_(IdentityOf(to))) {
      Try(to, request, tries_left - 1, PeerClient::IfDown::kWait);
      return;
    }
    const std::lock_guard lock(mutex_);
    addressees_.erase(request->number());
    settled_.notify_all();
  };
  client_.Call(to.address, &PeerClient::Stub::AsyncPost, *request, limit_, then, if_down);
}

bool ReliableSender::Flush(absl::Duration limit) {
  std::unique_lock lock(mutex_);
  return settled_.wait_for(lock, absl::ToChronoNanoseconds(limit), [this] {
    return std::all_of(addressees_.begin(), addressees_.end(),
                       [this](const auto& entry) { return is_gone_(entry.second); });
  });
}

bool ReliableSender::IsNew(const v1::PostRequest& request) {
  const std::lock_guard lock(mutex_);
  Sender& sender = senders_[Unpack(request.from())];
  sender.oldest = std::max(sender.oldest, request.oldest_number());
  sender.seen.erase(sender.seen.begin(), sender.seen.lower_bound(sender.oldest));
  return request.number() >= sender.oldest && sender.seen.insert(request.number()).second;
}

}  // namespace ringmend
