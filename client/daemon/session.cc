#include "client/daemon/session.h"

#include <algorithm>
#include <utility>

#include "collectives/base/errors.h"
#include "collectives/base/socket.h"
#include "collectives/host/staging_buffer.h"
#include "collectives/layout.h"
#include "collectives/types.h"

namespace ringmend {
namespace {

namespace local = v1::local;

// A call whose private tensors fit in here, after the room, takes one round trip.
constexpr size_t kWholeBytes = size_t{2} << 20;
constexpr size_t kCacheLine = 64;
constexpr size_t kStretchBytes = size_t{64} << 10;

size_t Padded(size_t size) { return (size + kCacheLine - 1) / kCacheLine * kCacheLine; }

const local::Tensor& EntryOf(const local::Run& run, size_t number) {
  const int index = static_cast<int>(number);
  return index < run.outputs_size() ? run.outputs(index) : run.inputs(index - run.outputs_size());
}

bool Fits(const local::Page& page, const Call& call) {
  if (page.tensor() >= call.tensor_count()) return false;
  const Tensor& tensor = call.tensor(page.tensor());
  const size_t size = BytesOf(tensor);
  const bool whole_elements = (page.offset() | page.size()) % SizeOf(tensor.dtype) == 0;
  return whole_elements && page.size() <= std::min(size, kStagingBytes) &&
         page.offset() <= size - page.size() && page.at() <= kStagingBytes - page.size();
}

// Each stretch of the room is filled just after it has been emptied, while it is in the cache. The
// stores are in the order of their places.
void Exchange(const Call& call, const local::Paging& paging, std::byte* room) {
  auto store = paging.stores().begin();
  size_t stored = 0;
  const auto store_up_to = [&](size_t end) {
    while (store != paging.stores().end() && store->at() + stored < end) {
      const size_t size = std::min(kStretchBytes, store->size() - stored);
      Unpack(call.tensor(store->tensor()), store->offset() + stored,
             {room + store->at() + stored, size});
      stored += size;
      if (stored < store->size()) continue;
      ++store;
      stored = 0;
    }
  };
  for (const local::Page& load : paging.loads()) {
    for (size_t loaded = 0; loaded < load.size(); loaded += kStretchBytes) {
      const size_t size = std::min(kStretchBytes, load.size() - loaded);
      store_up_to(load.at() + loaded + size);
      Pack(call.tensor(load.tensor()), load.offset() + loaded, {room + load.at() + loaded, size});
    }
  }
  store_up_to(kStagingBytes);
}

absl::Status Malformed() { return absl::UnavailableError("it sent a malformed reply"); }

}  // namespace

absl::StatusOr<Outcome> OutcomeOf(const local::Done& done) {
  std::vector<int> ranks(done.ranks().begin(), done.ranks().end());
  if (done.code() == 0) return Outcome{Members(std::move(ranks))};
  return Blaming({static_cast<absl::StatusCode>(done.code()), done.message()}, ranks);
}

Session::Session(Fd socket, std::shared_ptr<Region> staging)
    : wire_(std::move(socket)), staging_(std::move(staging)) {}

absl::StatusOr<std::unique_ptr<Session>> Session::Open(const std::string& socket, uint64_t key) {
  // Not for kLend, which would zero pages that the daemon may have lent when this session ends.
  auto staging = Region::Create(kStagingBytes + kWholeBytes, Region::Use::kLink);
  if (!staging.ok()) return staging.status();
  absl::StatusOr<Fd> connection = ConnectUnix(socket);
  if (!connection.ok()) return absl::UnavailableError(connection.status().message());
  std::unique_ptr<Session> session(new Session(*std::move(connection), *staging));
  if (!session->wire_.TrustedPeer()) return absl::UnavailableError("another user has its socket");
  local::Request request;
  request.mutable_attach()->set_key(key);
  request.mutable_attach()->set_region((*staging)->id());
  RINGMEND_TRY(session->Send(request, (*staging)->fd()));
  (*staging)->CloseFile();
  return session;
}

absl::Status Session::Send(const local::Request& request, int attached) {
  if (!request.SerializeToString(&bytes_)) return absl::InternalError("cannot encode a request");
  return wire_.Send(bytes_, waiter_, attached);
}

absl::Status Session::Receive() {
  const absl::StatusOr<absl::string_view> message = wire_.Receive(waiter_);
  if (!message.ok()) return message.status();
  return reply_.ParseFromArray(message->data(), static_cast<int>(message->size()))
             ? absl::OkStatus()
             : Malformed();
}

absl::Status Session::Ask(const local::Request& request) {
  RINGMEND_TRY(Send(request));
  RINGMEND_TRY(Receive());
  return reply_.has_done() ? absl::OkStatus() : Malformed();
}

absl::Status Session::Run(uint64_t group, const Call& call, int rank) {
  absl::Status status = Encode(group, call, rank);
  if (status.ok()) status = Converse(call, rank);
  if (std::ranges::any_of(homes_, [](const auto& home) { return home && home->privatized(); })) {
    status.Update(absl::CancelledError("another call on the same shared buffer was given up"));
  }
  for (const std::shared_ptr<Region>& home : homes_) {
    // A daemon that is only frozen may wake, and go on writing.
    if (!status.ok() && home) home->Privatize();
  }
  homes_.clear();
  return status;
}

absl::Status Session::Share(const std::shared_ptr<Region>& region) {
  if (!shared_.emplace(region->id(), region).second) return absl::OkStatus();
  local::Request request;
  request.mutable_share()->set_region(region->id());
  std::erase_if(shared_, [&](const auto& entry) {
    if (!entry.second.expired()) return false;
    request.mutable_share()->add_freed(entry.first);
    return true;
  });
  return Send(request, region->fd());
}

absl::Status Session::Encode(uint64_t group, const Call& call, int rank) {
  const bool on_gpu = OnGpu(call);
  size_t private_bytes = 0;
  for (size_t number = 0; number < call.tensor_count(); ++number) {
    const Tensor& tensor = call.tensor(number);
    const Bytes bytes(static_cast<const std::byte*>(tensor.data), BytesOf(tensor));
    homes_.push_back(!on_gpu && IsDense(tensor) && !bytes.empty() ? Region::Find(bytes) : nullptr);
    if (!homes_.back()) private_bytes += Padded(bytes.size());
  }

  // A sync seldom reads its tensors.
  const bool stages = !on_gpu && private_bytes <= kWholeBytes && call.verb != Verb::kSync;

  local::Run& run = *request_.mutable_run();
  run.Clear();
  run.set_group(group);
  run.set_verb(static_cast<uint32_t>(call.verb));
  run.set_op(static_cast<uint32_t>(call.op));
  run.set_root(call.root);
  run.set_tag(call.tag);
  if (call.issued) run.mutable_issued()->Add(call.issued->begin(), call.issued->end());
  if (call.timeout) run.set_timeout_nanos(std::max<int64_t>(1, ToInt64Nanoseconds(*call.timeout)));
  for (size_t number = 0, at = kStagingBytes; number < call.tensor_count(); ++number) {
    const Tensor& tensor = call.tensor(number);
    local::Tensor& entry = number < call.outputs.size() ? *run.add_outputs() : *run.add_inputs();
    entry.set_dtype(static_cast<uint32_t>(tensor.dtype));
    entry.mutable_shape()->Add(tensor.shape.begin(), tensor.shape.end());
    std::shared_ptr<Region>& home = homes_[number];
    if (home) {
      RINGMEND_TRY(Share(home));
      entry.set_offset(static_cast<std::byte*>(tensor.data) - home->data());
    } else if (stages) {
      home = staging_;
      entry.set_offset(at);
      if (Reads(call, rank, number)) Pack(tensor, 0, {home->data() + at, BytesOf(tensor)});
      at += Padded(BytesOf(tensor));
    }
    if (home) entry.set_region(home->id());
  }
  return on_gpu ? gpu_export_.Lend(call, rank, run) : absl::OkStatus();
}

absl::Status Session::Converse(const Call& call, int rank) {
  RINGMEND_TRY(Send(request_));
  RINGMEND_TRY(Receive());
  while (reply_.has_paging() && !OnGpu(call)) {
    RINGMEND_TRY(Swap(call, rank));
    RINGMEND_TRY(Receive());
  }
  if (!reply_.has_done()) return Malformed();
  if (OnGpu(call) && done().code() == 0) return gpu_export_.Collect(call, rank);
  for (size_t number = 0; done().code() == 0 && number < call.tensor_count(); ++number) {
    if (homes_[number] != staging_ || !Writes(call, rank, number)) continue;
    const Tensor& tensor = call.tensor(number);
    Unpack(tensor, 0,
           {staging_->data() + EntryOf(request_.run(), number).offset(), BytesOf(tensor)});
  }
  return absl::OkStatus();
}

absl::Status Session::Swap(const Call& call, int rank) {
  const local::Paging& paging = reply_.paging();
  const auto fits = [&](const local::Page& page) { return Fits(page, call); };
  const auto written = [&](const local::Page& page) { return Writes(call, rank, page.tensor()); };
  if (!std::ranges::all_of(paging.loads(), fits) || !std::ranges::all_of(paging.stores(), fits) ||
      !std::ranges::all_of(paging.stores(), written)) {
    return Malformed();
  }
  Exchange(call, paging, staging_->data());
  local::Request answer;
  answer.set_swapped(true);
  return Send(answer);
}

}  // namespace ringmend
