#include "server/bootstrap/rendezvous.h"

#include <grpcpp/server.h>
#include <netdb.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <memory>
#include <mutex>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/time/clock.h"
#include "collectives/base/errors.h"
#include "collectives/base/fd.h"
#include "collectives/base/interrupt.h"
#include "collectives/base/waiter.h"
#include "ringmend/v1/rendezvous.grpc.pb.h"
#include "server/config/address.h"
#include "server/rpc/access.h"

namespace ringmend {
namespace {

constexpr absl::Duration kFirstPause = absl::Milliseconds(5);
constexpr absl::Duration kLongestPause = absl::Milliseconds(400);
constexpr absl::Duration kCallLimit = absl::Seconds(5);
// A member that has not asked for this long has died, and one that was restarted takes its place.
constexpr absl::Duration kSilence = absl::Seconds(3);
constexpr absl::Duration kLongestBetweenReports = absl::Seconds(30);

gpr_timespec In(absl::Duration delay) {
  return gpr_time_add(gpr_now(GPR_CLOCK_MONOTONIC),
                      gpr_time_from_nanos(absl::ToInt64Nanoseconds(delay), GPR_TIMESPAN));
}

bool IsWellFormed(const v1::Attendee& attendee) {
  const auto valid = [](const std::string& address) { return ParseAddress(address).ok(); };
  // A launcher has a port for each of its ranks, and one more.
  return !attendee.addresses().empty() &&
         std::cmp_less_equal(attendee.addresses_size(), kMaxPeers + 1) &&
         std::ranges::all_of(attendee.addresses(), valid);
}

// The address that packets to `numeric_host` would come from; empty without a route. None is sent.
std::string SourceAddressFor(const std::string& numeric_host) {
  const addrinfo hints{.ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_DGRAM};
  addrinfo* found = nullptr;
  if (getaddrinfo(numeric_host.c_str(), "1", &hints, &found) != 0) return "";
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);
  const Fd probe(socket(found->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  sockaddr_storage storage{};
  auto* source = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof storage;
  std::array<char, NI_MAXHOST> text{};
  if (connect(probe.get(), found->ai_addr, found->ai_addrlen) == 0 &&
      getsockname(probe.get(), source, &size) == 0) {
    getnameinfo(source, size, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  }
  return text.data();
}

// The list that member 0 keeps.
class Register final : public v1::Rendezvous::Service {
 public:
  Register(const Meeting& meeting, const Settings& settings)
      : meeting_(meeting), settings_(settings), entries_(meeting.count) {}

  grpc::Status Meet(grpc::ServerContext* context, const v1::MeetRequest* request,
                    v1::MeetReply* reply) override {
    const grpc::Status admitted = Authorize(settings_, *context);
    return admitted.ok() ? Enter(*request, *reply) : admitted;
  }

  grpc::Status Enter(const v1::MeetRequest& request, v1::MeetReply& reply);

  // Whether every member has been given the full list, or has died.
  bool Served() {
    const std::lock_guard lock(mutex_);
    return std::ranges::all_of(entries_, [](const Entry& e) { return e.served || e.Silent(); });
  }

 private:
  struct Entry {
    bool Silent() const { return Uptime() - heard > kSilence; }

    v1::Attendee attendee;
    absl::Duration heard = -absl::InfiniteDuration();
    bool served = false;
  };

  const Meeting& meeting_;
  const Settings& settings_;
  std::mutex mutex_;
  std::vector<Entry> entries_;
  bool complete_ = false;
};

grpc::Status Register::Enter(const v1::MeetRequest& request, v1::MeetReply& reply) {
  const auto refuse = [](const auto&... words) {
    return grpc::Status(grpc::FAILED_PRECONDITION, absl::StrCat(words...));
  };
  if (request.count() != meeting_.count) {
    return refuse("the job there has ", meeting_.count, " ", meeting_.noun, "s, not ",
                  request.count());
  }
  if (request.index() < 0 || request.index() >= meeting_.count ||
      !IsWellFormed(request.attendee())) {
    return refuse("the request is malformed");
  }
  const std::lock_guard lock(mutex_);
  Entry& entry = entries_[request.index()];
  if (!std::ranges::equal(entry.attendee.addresses(), request.attendee().addresses()) &&
      (complete_ || !entry.Silent())) {
    return refuse(meeting_.noun, " ", request.index(), " is already there, from ",
                  entry.attendee.addresses(0));
  }
  entry.attendee = request.attendee();
  entry.heard = Uptime();
  for (int index = 0; index < meeting_.count; ++index) {
    if (entries_[index].attendee.addresses().empty()) reply.add_absent(index);
  }
  if (!reply.absent().empty()) return grpc::Status::OK;
  complete_ = entry.served = true;
  for (const Entry& each : entries_) *reply.add_attendees() = each.attendee;
  return grpc::Status::OK;
}

// One member's attempts. A step that returns NOT_FOUND is tried again, and says what it waits for.
class Member {
 public:
  Member(const Meeting& meeting, Settings settings, Address venue)
      : meeting_(meeting), settings_(std::move(settings)), venue_(std::move(venue)) {
    request_.set_index(meeting.index);
    request_.set_count(meeting.count);
  }
  ~Member() {
    if (server_) server_->Shutdown(In(kLongestPause));
  }

  absl::StatusOr<Roster> Run();

 private:
  absl::Status Introduce();
  absl::Status Serve();
  absl::Status Ask(v1::MeetReply& reply);
  absl::StatusOr<Roster> Step();
  std::string NameAbsent() const {
    return absl::StrReplaceAll(NameRanks(absent_), {{"rank", meeting_.noun}});
  }

  const Meeting& meeting_;
  const Settings settings_;
  const Address venue_;
  v1::MeetRequest request_;
  std::vector<int> absent_ = {0};
  std::unique_ptr<v1::Rendezvous::Stub> stub_;
  Register register_{meeting_, settings_};
  std::unique_ptr<grpc::Server> server_;
};

absl::Status Member::Introduce() {
  const absl::StatusOr<std::vector<std::string>> hosts = Resolve(venue_.host);
  if (!hosts.ok()) return hosts.status();
  const bool local = std::ranges::all_of(*hosts, IsLoopback);
  if (meeting_.many_hosts && local && venue_.host != "localhost" && !IsLoopback(venue_.host)) {
    return absl::InvalidArgumentError(absl::StrCat(
        venue_.host, " resolves to the loopback address ", hosts->front(), " here, where other ",
        "hosts cannot reach it: give it its real address in /etc/hosts, or use that address"));
  }
  std::string own = meeting_.own_host;
  for (const std::string& host : *hosts) {
    if (own.empty() && IsLoopback(host) == local) own = SourceAddressFor(host);
  }
  if (own.empty()) return absl::NotFoundError("there is no route to it");
  for (const int port : meeting_.own_ports) {
    request_.mutable_attendee()->add_addresses(Address{own, port}.ToString());
  }
  return absl::OkStatus();
}

absl::Status Member::Serve() {
  // Its own entry comes first, so that no one else can take it.
  v1::MeetReply ignored;
  register_.Enter(request_, ignored);
  grpc::ServerBuilder builder;
  RINGMEND_TRY(Listen(settings_, settings_.listen, builder));
  server_ = builder.RegisterService(&register_).BuildAndStart();
  if (server_) return absl::OkStatus();
  return absl::FailedPreconditionError("cannot listen on " + settings_.listen);
}

absl::Status Member::Ask(v1::MeetReply& reply) {
  if (!stub_) stub_ = v1::Rendezvous::NewStub(MakeChannel(settings_, venue_.ToString()));
  grpc::ClientContext context;
  Sign(settings_, context);
  context.set_deadline(In(kCallLimit));
  grpc::CompletionQueue queue;
  grpc::Status status;
  const auto call = stub_->AsyncMeet(&context, request_, &queue);
  call->Finish(&reply, &status, &status);
  void* tag = nullptr;
  bool ok = false;
  bool interrupted = false;
  while (queue.AsyncNext(&tag, &ok, In(kInterruptInterval)) == grpc::CompletionQueue::TIMEOUT) {
    interrupted = interrupted || InterruptRequested();
    if (interrupted) context.TryCancel();
  }
  if (interrupted) return Interrupted();
  if (status.ok()) return absl::OkStatus();
  if (status.error_code() == grpc::FAILED_PRECONDITION ||
      status.error_code() == grpc::UNAUTHENTICATED) {
    return absl::FailedPreconditionError(absl::StrCat("the rendezvous at ", venue_.ToString(),
                                                      " refused this ", meeting_.noun, ": ",
                                                      Explain(status)));
  }
  stub_.reset();  // A channel that has failed waits before it connects again.
  return absl::NotFoundError(Explain(status));
}

absl::StatusOr<Roster> Member::Step() {
  if (!request_.has_attendee()) RINGMEND_TRY(Introduce());
  v1::MeetReply reply;
  if (meeting_.index == 0) {
    if (!server_) RINGMEND_TRY(Serve());
    register_.Enter(request_, reply);
  } else {
    RINGMEND_TRY(Ask(reply));
  }
  if (!reply.absent().empty()) {
    absent_.assign(reply.absent().begin(), reply.absent().end());
    return absl::NotFoundError("");
  }
  if (reply.attendees_size() != meeting_.count ||
      !std::ranges::all_of(reply.attendees(), IsWellFormed) ||
      reply.attendees(meeting_.index).addresses_size() != request_.attendee().addresses_size()) {
    return absl::NotFoundError("its answer is malformed");
  }
  Roster roster;
  for (const v1::Attendee& each : reply.attendees()) {
    roster.emplace_back(each.addresses().begin(), each.addresses().end());
  }
  return roster;
}

absl::StatusOr<Roster> Member::Run() {
  const absl::Duration start = Uptime();
  absl::Duration next_report = absl::Seconds(1);
  absl::StatusOr<Roster> roster;
  while (absl::IsNotFound((roster = Step()).status())) {
    const absl::Duration waited = Uptime() - start;
    const absl::string_view why = roster.status().message();
    const std::string where =
        absl::StrCat("to the rendezvous at ", venue_.ToString(), why.empty() ? "" : ": ", why);
    if (waited >= settings_.join_timeout) {
      return Blaming(absl::DeadlineExceededError(
                         absl::StrCat(NameAbsent(), " did not come within ",
                                      absl::FormatDuration(settings_.join_timeout), " ", where)),
                     absent_);
    }
    if (waited >= next_report) {
      Log(meeting_.index, absl::StrCat("waiting for ", NameAbsent(), " to come ", where));
      next_report = waited + std::min(3 * waited, kLongestBetweenReports);
    }
    absl::SleepFor(std::clamp(waited / 4, kFirstPause, kLongestPause));
    if (InterruptRequested()) return Interrupted();
  }
  // A member is served the next time it asks, so this takes no longer than kSilence.
  while (roster.ok() && server_ && !register_.Served()) {
    absl::SleepFor(kFirstPause);
    if (InterruptRequested()) return Interrupted();
  }
  return roster;
}

}  // namespace

absl::StatusOr<Roster> Rendezvous(const Meeting& meeting, const SettingTexts& texts) {
  if (meeting.index < 0 || meeting.index >= meeting.count) {
    return absl::InvalidArgumentError(absl::StrCat(meeting.noun, " ", meeting.index,
                                                   " is out of range, as the job has ",
                                                   meeting.noun, "s 0 to ", meeting.count - 1));
  }
  if (meeting.count == 1) {
    const std::string host = meeting.own_host.empty() ? "127.0.0.1" : meeting.own_host;
    Roster roster(1);
    for (const int port : meeting.own_ports) roster[0].push_back(Address{host, port}.ToString());
    return roster;
  }
  const absl::StatusOr<Address> venue = ParseAddress(meeting.address);
  if (!venue.ok()) {
    return absl::InvalidArgumentError(absl::StrCat("rendezvous: ", venue.status().message()));
  }
  // As for a job of one worker at that address.
  SettingTexts access = texts;
  access.insert_or_assign("rank", std::string("0"));
  access["peers"] = access["listen"] = venue->ToString();
  access.erase("min-workers");
  absl::StatusOr<Settings> settings = ParseSettings(access);
  if (!settings.ok()) return settings.status();
  return Member(meeting, *std::move(settings), *venue).Run();
}

}  // namespace ringmend
