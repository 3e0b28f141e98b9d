#include "server/group/nccl_comm_factory.h"

#include <ifaddrs.h>
#include <netdb.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "absl/strings/str_cat.h"
#include "collectives/base/errors.h"
#include "collectives/signature.h"
#include "server/config/address.h"
#include "server/group/process_group.h"

namespace ringmend {
namespace {

// A letter is this byte, the channel, and NCCL's id.
constexpr char kIdLetter = 'N';
constexpr size_t kLetterHead = 1 + sizeof(uint64_t);

// The network interface that has `address`, or nothing.
std::string InterfaceWith(const std::string& address) {
  const absl::StatusOr<Address> parsed = ParseAddress(address);
  if (!parsed.ok()) return "";
  const absl::StatusOr<std::vector<std::string>> hosts = Resolve(parsed->host);
  ifaddrs* first = nullptr;
  if (!hosts.ok() || getifaddrs(&first) != 0) return "";
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, freeifaddrs);
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    char host[NI_MAXHOST];
    if (entry->ifa_addr != nullptr &&
        getnameinfo(entry->ifa_addr, sizeof(sockaddr_in6), host, sizeof host, nullptr, 0,
                    NI_NUMERICHOST) == 0 &&
        std::ranges::count(*hosts, host) > 0) {
      return entry->ifa_name;
    }
  }
  return "";
}

// NCCL has no other way to be told, and by itself picks the first interface that it finds.
void TellInterface(const Settings& settings) {
  std::string name = InterfaceWith(settings.listen);
  if (name.empty()) name = InterfaceWith(settings.peers[settings.rank]);
  if (!name.empty()) setenv("NCCL_SOCKET_IFNAME", ("=" + name).c_str(), /*replace=*/0);
}

}  // namespace

NcclCommFactory::NcclCommFactory(Site& site)
    : site_(site), watchdog_(site.settings.rank, site.settings.failure_timeout) {}

absl::Status NcclCommFactory::Admit(const Call& call) {
  RINGMEND_TRY(CheckGpuCall(call));
  std::call_once(told_interface_, TellInterface, site_.settings);
  return Nccl::Load().status();
}

std::unique_ptr<NcclCommunicator> NcclCommFactory::NewCommunicator(Circle circle,
                                                                   HostCommunicator& host,
                                                                   Waiter& waiter) {
  // Peers ask how far a stream has come as they would ask about a group of this name.
  const uint64_t name = Mix(circle.channel, kIdLetter);
  const Members members = circle.members;
  NcclCommunicator::Setup setup{.members = members,
                                .index = static_cast<size_t>(IndexOf(members, site_.settings.rank)),
                                .timeout = site_.settings.timeout,
                                .options = {static_cast<uint64_t>(circle.group), name}};
  setup.options.late = [this, name, members](uint64_t sequence) {
    return site_.control->Late(GroupId{name}, Sequence{sequence}, {members.begin(), members.end()});
  };
  setup.options.on_failure = std::move(circle.on_failure);
  setup.share = [this, &waiter, circle = std::move(circle)](std::string& id) {
    return Share(circle, waiter, id);
  };
  return std::make_unique<NcclCommunicator>(std::move(setup), watchdog_, host, waiter);
}

// Down a binary tree, so that no worker connects to all others.
absl::Status NcclCommFactory::Share(const Circle& circle, Waiter& waiter, std::string& id) {
  const auto index = static_cast<size_t>(IndexOf(circle.members, site_.settings.rank));
  if (index != 0) {
    RINGMEND_TRY(site_.wait_queue.Await(waiter, [&] {
      absl::MutexLock lock(&mutex_);
      auto node = ids_.extract(circle.channel);
      if (node) id = std::move(node.mapped());
      return !node.empty();
    }));
  }
  std::string letter(1, kIdLetter);
  letter.append(reinterpret_cast<const char*>(&circle.channel), sizeof circle.channel).append(id);
  for (const PeerInfo& card : circle.cards) {
    const int other = IndexOf(circle.members, ToInt(card.rank));
    if (other > 0 && static_cast<size_t>(other - 1) / 2 == index)
      site_.control->Post(card.rank, letter);
  }
  return absl::OkStatus();
}

bool NcclCommFactory::Deliver(const std::string& letter) {
  if (letter.size() < kLetterHead || letter[0] != kIdLetter) return false;
  uint64_t channel = 0;
  std::memcpy(&channel, letter.data() + 1, sizeof channel);
  absl::MutexLock lock(&mutex_);
  ids_[channel] = letter.substr(kLetterHead);
  return true;
}

void NcclCommFactory::Stop() {
  watchdog_.Stop();
  // A stream may wait for ever on a trainer that died, and unmapping would wait for that stream.
  absl::MutexLock lock(&mutex_);
  for (const auto& [session, loan] : imports_) loan->gpu->LeakResources();
}

std::shared_ptr<GpuImport> NcclCommFactory::TakeImport(uint64_t session) {
  absl::MutexLock lock(&mutex_);
  auto node = imports_.extract(session);
  return node ? std::move(node.mapped()) : nullptr;
}

void NcclCommFactory::KeepImport(uint64_t session, std::shared_ptr<GpuImport> loan) {
  absl::MutexLock lock(&mutex_);
  imports_[session] = std::move(loan);
}

void NcclCommFactory::ReleaseImports() {
  std::map<uint64_t, std::shared_ptr<GpuImport>> returned;
  absl::MutexLock lock(&mutex_);
  returned.swap(imports_);
}

}  // namespace ringmend
