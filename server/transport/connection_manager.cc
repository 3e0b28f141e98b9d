#include "server/transport/connection_manager.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <string>

#include "absl/strings/str_cat.h"
#include "collectives/base/errors.h"
#include "collectives/call.h"
#include "collectives/shm/shm.h"
#include "collectives/tcp/tcp.h"
#include "server/config/address.h"

namespace ringmend {
namespace {

// Network namespaces of one machine are hosts of their own, but share its cores.
absl::string_view MachineOf(const PeerInfo& card) {
  return absl::string_view(card.host).substr(0, card.host.find('/'));
}

int UsableCores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : CPU_SETSIZE;
}

// A deep pipeline hides latency. Within a host there is little, and a shallow one stays in the
// cache.
Pipeline PipelineOf(const Placement& placement, const Settings& settings) {
  const bool one_host =
      std::ranges::count(placement.hosts, placement.hosts[0]) == std::ssize(placement.hosts);
  // gRPC has a high cost for each message.
  if (settings.transport == Transport::kGrpc || (!one_host && !settings.tls_cert.empty())) {
    return {.segment_bytes = size_t{1} << 20, .window = 2};
  }
  if (!one_host) return {};
  if (!placement.shm) return {.window = 1};
  if (placement.hosts.size() > 2) return {.window = 2};
  return {.segment_bytes = size_t{512} << 10, .window = 1};
}

std::string HostOf(const std::string& address) {
  return ParseAddress(address).value_or(Address()).host;
}

}  // namespace

bool ConnectionManager::UsesShm() const {
  return settings_.transport == Transport::kAuto || settings_.transport == Transport::kShm;
}

absl::Status ConnectionManager::Listen() {
  card_ = {
      .rank = Rank{settings_.rank}, .address = settings_.peers[settings_.rank], .host = HostId()};
  if (getentropy(&card_.incarnation, sizeof card_.incarnation) != 0 ||
      getentropy(card_.secret.data(), card_.secret.size()) != 0) {
    return absl::ErrnoToStatus(errno, "cannot draw a secret");
  }
  const LinkSink sink = [this](const LinkHello& hello, std::unique_ptr<Link> link) {
    Park(hello, std::move(link));
  };
  if (UsesShm()) {
    card_.shm_socket =
        absl::StrCat("@ringmend-link-", absl::Hex(static_cast<uint64_t>(card_.incarnation)));
    auto acceptor = ListenShm(card_.shm_socket, card_.secret, sink);
    if (!acceptor.ok()) return acceptor.status();
    shm_ = *std::move(acceptor);
  }
  // A tcp link is not encrypted.
  const bool prefers_tcp = settings_.transport == Transport::kAuto && settings_.tls_cert.empty();
  if (prefers_tcp || settings_.transport == Transport::kTcp) {
    auto listener = ListenTcp(HostOf(settings_.listen), card_.secret, sink);
    if (absl::IsNotFound(listener.status()) && settings_.transport == Transport::kAuto) {
      Log(settings_.rank, absl::StrCat(listener.status().message(),
                                       "; other hosts will reach this worker over grpc"));
      return absl::OkStatus();
    }
    if (!listener.ok()) return listener.status();
    tcp_ = std::move(listener->acceptor);
    card_.tcp_port = listener->port;
  }
  return absl::OkStatus();
}

void ConnectionManager::StopListening() {
  shm_.reset();
  tcp_.reset();
  absl::MutexLock lock(&mutex_);
  parked_.clear();
}

absl::Status ConnectionManager::CheckReach(const std::vector<PeerInfo>& cards) const {
  for (const PeerInfo& card : cards) {
    if (settings_.transport == Transport::kShm && card.host != card_.host) {
      return absl::FailedPreconditionError(absl::StrCat(
          "transport is shm, but ", NameWorker(settings_, ToInt(card.rank), card.address),
          " is on another host; use transport=auto"));
    }
  }
  return absl::OkStatus();
}

Placement ConnectionManager::Place(const Members& members,
                                   const std::vector<PeerInfo>& cards) const {
  Placement placement{.members = members,
                      .index = static_cast<size_t>(IndexOf(members, settings_.rank)),
                      .hosts = std::vector<int>(members.size()),
                      .shm = UsesShm()};
  // Hosts are numbered by their lowest rank, whatever their ids are in this run.
  std::map<absl::string_view, int> lowest;
  for (const PeerInfo& card : cards) {
    int& rank = lowest.try_emplace(card.host, ToInt(card.rank)).first->second;
    rank = std::min(rank, ToInt(card.rank));
  }
  int neighbours = 0;
  for (const PeerInfo& card : cards) {
    const int index = IndexOf(members, ToInt(card.rank));
    if (index >= 0) placement.hosts[index] = lowest[card.host];
    if (MachineOf(card) == MachineOf(card_)) ++neighbours;
  }
  placement.pipeline = PipelineOf(placement, settings_);
  placement.may_spin = neighbours <= UsableCores();
  return placement;
}

absl::StatusOr<std::unique_ptr<Link>> ConnectionManager::Open(Control& control,
                                                              const PeerInfo& peer,
                                                              uint64_t channel, Waiter& waiter) {
  control.Watch(peer.rank);
  auto link = card_.rank < peer.rank
                  ? Dial(control, peer, {channel, settings_.rank, peer.secret}, waiter)
                  : Await(peer, channel, waiter);
  if (link.ok() && std::cmp_less(ToInt(peer.rank), traffic_.size())) {
    Traffic& traffic = traffic_[ToInt(peer.rank)];
    traffic.link = (*link)->kind();
    (*link)->slept = &traffic.slept;
  }
  return link;
}

absl::StatusOr<std::unique_ptr<Link>> ConnectionManager::Await(const PeerInfo& peer,
                                                               uint64_t channel, Waiter& waiter) {
  std::unique_ptr<Link> link;
  RINGMEND_TRY(wait_queue_.Await(waiter, [&] {
    absl::MutexLock lock(&mutex_);
    if (auto node = parked_.extract({channel, ToInt(peer.rank)})) link = std::move(node.mapped());
    return link != nullptr;
  }));
  return link;
}

void ConnectionManager::Park(const LinkHello& hello, std::unique_ptr<Link> link) {
  {
    absl::MutexLock lock(&mutex_);
    parked_[{hello.channel, hello.from}].swap(link);
  }
  wait_queue_.Wake();
}

void ConnectionManager::DiscardBefore(uint64_t channel) {
  absl::MutexLock lock(&mutex_);
  std::erase_if(parked_, [channel](const auto& entry) { return entry.first.first < channel; });
}

absl::StatusOr<std::unique_ptr<Link>> ConnectionManager::Accept(uint64_t channel, Waiter& waiter,
                                                                int& from) {
  std::unique_ptr<Link> link;
  bool slept = false;
  RINGMEND_TRY(wait_queue_.Await(waiter, [&] {
    absl::MutexLock lock(&mutex_);
    const auto found = parked_.lower_bound({channel, 0});
    if (found == parked_.end() || found->first.first != channel) return std::exchange(slept, true);
    from = static_cast<int>(found->first.second);
    link = std::move(parked_.extract(found).mapped());
    return true;
  }));
  return link;
}

absl::StatusOr<std::unique_ptr<Link>> ConnectionManager::Dial(Control& control,
                                                              const PeerInfo& peer,
                                                              const LinkHello& hello,
                                                              Waiter& waiter) {
  if (UsesShm() && peer.host == card_.host) {
    auto link = DialShm(peer.shm_socket, hello);
    // Running out of files or memory is this worker's own trouble.
    if (link.ok() || absl::IsResourceExhausted(link.status())) return link;
    return LinkFailure(ToInt(peer.rank), link.status().message());
  }
  bool try_tcp = peer.tcp_port != 0;
  {
    absl::MutexLock lock(&mutex_);
    try_tcp = try_tcp && !without_tcp_.contains(peer.incarnation);
  }
  if (try_tcp) {
    auto link =
        DialTcp(HostOf(peer.address), peer.tcp_port, hello, settings_.failure_timeout, waiter);
    if (!absl::IsNotFound(link.status())) return link;
    const std::string problem = absl::StrCat("cannot reach tcp port ", peer.tcp_port, " of ",
                                             NameWorker(settings_, ToInt(peer.rank), peer.address),
                                             ": ", link.status().message());
    if (settings_.transport == Transport::kTcp) return LinkFailure(ToInt(peer.rank), problem);
    Log(settings_.rank, problem + "; falling back to grpc, which is slower");
    absl::MutexLock lock(&mutex_);
    without_tcp_.insert(peer.incarnation);
  }
  return control.Dial(peer, hello);
}

}  // namespace ringmend
