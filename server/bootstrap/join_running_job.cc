#include "server/bootstrap/join_running_job.h"

#include "absl/strings/ascii.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/time/clock.h"
#include "collectives/base/errors.h"
#include "collectives/base/waiter.h"
#include "ringmend/v1/peer.grpc.pb.h"
#include "server/bootstrap/interface.h"
#include "server/config/address.h"
#include "server/rpc/interruptible_call.h"
#include "server/rpc/tls_diagnosis.h"

namespace ringmend {
namespace {

constexpr absl::Duration kAssignTimeout = absl::Seconds(5);
constexpr absl::Duration kRetryDelay = absl::Milliseconds(100);

// Only one member hands out ranks, so that two newcomers never get the same. The others name it.
absl::StatusOr<v1::AssignResponse> AskForRanks(const Settings& settings, const std::string& first,
                                               size_t count) {
  v1::AssignRequest request;
  request.set_protocol(kPeerProtocol);
  request.set_count(count);
  const absl::Duration deadline = Uptime() + settings.join_timeout;
  bool reported = false;
  for (std::string address = first;;) {
    v1::Peer::Stub stub(MakeChannel(settings, address));
    const auto start = [&](auto* context, auto* queue) {
      return stub.AsyncAssign(context, request, queue);
    };
    v1::AssignResponse response;
    const std::optional<grpc::Status> status =
        CallInterruptibly(settings, kAssignTimeout, start, response);
    if (!status) return Interrupted();
    if (status->ok() && response.redirect().empty()) return response;
    if (status->ok() && address == first) {
      address = response.redirect();
      continue;
    }
    const std::string problem = absl::StrCat(
        "the worker at ", address, ": ",
        status->ok() ? "its members are changing" : Diagnose(settings, address, *status));
    if (!status->ok() && status->error_code() != grpc::UNAVAILABLE &&
        status->error_code() != grpc::DEADLINE_EXCEEDED) {
      return absl::FailedPreconditionError("cannot join through " + problem);
    }
    if (Uptime() >= deadline) {
      return absl::DeadlineExceededError(absl::StrCat("could not join within ",
                                                      absl::FormatDuration(settings.join_timeout),
                                                      " through ", problem));
    }
    if (!std::exchange(reported, true)) Log(-1, "waiting to join through " + problem);
    absl::SleepFor(kRetryDelay);
    if (InterruptRequested()) return Interrupted();
    address = first;
  }
}

// The address at which the job's workers can reach this host.
absl::StatusOr<Address> OwnAddress(const Settings& settings, const Address& member) {
  if (!settings.advertise.empty()) return ParseHostOrAddress(settings.advertise);
  if (const absl::StatusOr<Address> listen = ParseAddress(settings.listen);
      listen.ok() && !IsWildcard(listen->host))
    return listen;
  RINGMEND_ASSIGN(const std::vector<std::string> hosts, Resolve(member.host));
  const std::string usual = SourceAddressFor(hosts.front());
  if (usual.empty()) return absl::UnavailableError("join: there is no route to " + member.host);
  if (IsLoopback(usual)) return Address{usual};
  RINGMEND_ASSIGN(const std::string chosen, ChooseOwnHost(usual, /*many_hosts=*/true));
  return Address{chosen};
}

}  // namespace

absl::StatusOr<std::vector<int>> JoinRunningJob(const std::string& address,
                                                const std::vector<int>& ports,
                                                SettingTexts& texts) {
  const absl::StatusOr<Address> member = ParseAddress(absl::StripAsciiWhitespace(address));
  if (!member.ok()) return Invalid("join: ", member.status().message());
  RINGMEND_ASSIGN(const Settings settings, ParseCallerSettings(texts));
  RINGMEND_TRY(CheckFreeDescriptors());
  RINGMEND_ASSIGN(const v1::AssignResponse response,
                  AskForRanks(settings, member->ToString(), ports.size()));
  RINGMEND_ASSIGN(const Address own, OwnAddress(settings, *member));

  texts.erase("peers");
  for (const auto& entry : response.settings()) texts.emplace(entry.first, entry.second);
  std::vector<std::string> peers = absl::StrSplit(texts["peers"], ',');
  std::vector<int> ranks(response.ranks().begin(), response.ranks().end());
  const auto is_valid = [&](int rank) { return rank >= 0 && rank < std::ssize(peers); };
  if (ranks.size() != ports.size() || !std::ranges::all_of(ranks, is_valid)) {
    return absl::FailedPreconditionError(absl::StrCat("the answer of ", address, " is malformed"));
  }
  for (size_t i = 0; i < ranks.size(); ++i) {
    peers[ranks[i]] =
        Address{own.host, own.port != 0 ? own.port + static_cast<int>(i) : ports[i]}.ToString();
  }
  texts["peers"] = absl::StrJoin(peers, ",");
  return ranks;
}

}  // namespace ringmend
