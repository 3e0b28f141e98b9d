// Letters between workers.
#pragma once

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <utility>

#include "health/probe.h"
#include "server/caller.h"
#include "server/control.h"

namespace ringmend {

// Thread-safe.
class Courier {
 public:
  enum class Effort : uint8_t { kOnce, kInsist };

  // `limit` is for one try. It stops caring for a letter whose addressee `is_gone`.
  Courier(Identity self, Caller& caller, absl::Duration limit,
          std::function<bool(Identity)> is_gone)
      : self_(self), caller_(caller), limit_(limit), is_gone_(std::move(is_gone)) {}

  void Send(const Card& to, std::string letter, Effort effort);
  // Waits until no letter that matters is on its way. False if `limit` passed first.
  bool Flush(absl::Duration limit);

  // Whether a letter that has come was not here before.
  bool IsNew(const v1::PostRequest& request);

 private:
  struct Sender {
    uint64_t oldest = 0;
    std::set<uint64_t> seen;  // From `oldest` on.
  };

  void Try(const Card& to, const std::shared_ptr<const v1::PostRequest>& request, int tries_left,
           Caller::IfDown if_down);

  const Identity self_;
  Caller& caller_;
  const absl::Duration limit_;
  const std::function<bool(Identity)> is_gone_;

  std::mutex mutex_;
  std::condition_variable settled_;
  uint64_t next_number_ = 0;
  std::map<uint64_t, Identity> addressees_;  // Of the letters on their way.
  std::map<Identity, Sender> senders_;
};

}  // namespace ringmend
