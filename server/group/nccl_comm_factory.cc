#include "server/group/nccl_comm_factory.h"

#include <ifaddrs.h>

#include <cstdlib>

#include "server/config/address.h"

namespace ringmend {
namespace {

// The network interface that has `address`, or nothing.
std::string InterfaceWith(const std::string& address) {
  const absl::StatusOr<Address> parsed = ParseAddress(address);
  if (!parsed.ok()) return "";
  const absl::StatusOr<std::vector<std::string>> hosts = Resolve(parsed->host);
  ifaddrs* first = nullptr;
  if (!hosts.ok() || getifaddrs(&first) != 0) return "";
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, freeifaddrs);
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr != nullptr &&
        std::ranges::count(*hosts, NumericHost(entry->ifa_addr)) > 0) {
      return entry->ifa_name;
    }
  }
  return "";
}

// Makes NCCL use this worker's interface. Without this variable it takes the first that it finds.
void SetNcclInterface(const Settings& settings) {
  std::string name = InterfaceWith(settings.listen);
  if (name.empty()) name = InterfaceWith(settings.peers[settings.rank]);
  if (!name.empty()) setenv("NCCL_SOCKET_IFNAME", ("=" + name).c_str(), /*replace=*/0);
}

}  // namespace

absl::Status NcclCommFactory::CheckSupported(const Call& call) {
  RINGMEND_TRY(CheckGpuCall(call));
  std::call_once(interface_set_, SetNcclInterface, settings_);
  return Nccl::Load().status();
}

std::unique_ptr<NcclCommunicator> NcclCommFactory::Create(const CommunicatorSpec& spec,
                                                          HostCommunicator& host, Waiter& waiter) {
  // Peers ask how far a stream has got with the Progress RPC, using this in place of a group's id.
  const uint64_t name =
      Mix(Mix(static_cast<uint64_t>(spec.channel.group), spec.channel.number), 'N');
  NcclCommunicator::Setup setup{.members = spec.members,
                                .index = static_cast<size_t>(IndexOf(spec.members, settings_.rank)),
                                .timeout = settings_.timeout,
                                .options = {static_cast<uint64_t>(spec.channel.group), name}};
  setup.options.late = [this, name, members = spec.members](uint64_t sequence) {
    return messenger_.Late(GroupId{name}, Sequence{sequence}, members).ranks;
  };
  setup.options.on_failure = spec.on_gpu_failure;
  setup.share = [this, &waiter, spec](std::string& id) { return BroadcastId(spec, waiter, id); };
  return std::make_unique<NcclCommunicator>(std::move(setup), watchdog_, host, waiter);
}

// The id goes down a binary tree, so that no worker has to connect to all others.
absl::Status NcclCommFactory::BroadcastId(const CommunicatorSpec& spec, Waiter& waiter,
                                          std::string& id) {
  const auto index = static_cast<size_t>(IndexOf(spec.members, settings_.rank));
  Envelope envelope{.kind = Envelope::Kind::kNcclId, .channel = spec.channel};
  if (index != 0) {
    const int parent = spec.members[(index - 1) / 2];
    RINGMEND_ASSIGN(const Envelope match, matches_.Await(parent, envelope, waiter));
    id = match.body;
  }
  envelope.body = id;
  for (const size_t child : {2 * index + 1, 2 * index + 2}) {
    if (child < spec.members.size()) messenger_.PostReliably(Rank{spec.members[child]}, envelope);
  }
  return absl::OkStatus();
}

}  // namespace ringmend
