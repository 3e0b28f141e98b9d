// Daemons whose trainers use nothing but collectives.proto.
#include <google/protobuf/text_format.h>
#include <grpcpp/generic/generic_stub.h>

#include <csignal>
#include <future>
#include <numeric>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "ringmend/v1/collectives.grpc.pb.h"
#include "server/rpc/access.h"
#include "tests/support/cluster.h"

namespace ringmend::test {
namespace {

using Ints = std::vector<int32_t>;

struct Result {
  grpc::Status status;
  Ints values;
  Ints members;
  std::string blamed;
};

testing::AssertionResult Fails(const grpc::Status& status, grpc::StatusCode code,
                               const std::string& text) {
  return testing::AssertionResult(status.error_code() == code &&
                                  absl::StrContains(status.error_message(), text))
         << status.error_code() << " " << status.error_message();
}

std::string Int32(const std::string& field, size_t count) {
  return absl::StrCat(" ", field, " { dtype: 'int32' shape: ", count, " }");
}

class Client {
 public:
  explicit Client(const std::string& address, const std::string& token = "right")
      : settings_{.token = token}, stub_(v1::Collectives::NewStub(MakeChannel({}, address))) {}
  ~Client() { Vanish(); }

  void Attach(bool heartbeats = false) {
    v1::AttachRequest request;
    request.set_heartbeats(heartbeats);
    attached_ = stub_->Attach(attachment_.get(), request);
  }
  grpc::Status AwaitSeat() { return attached_->Read(&slot_) ? grpc::Status::OK : AwaitEnd(); }
  grpc::Status AwaitEnd() { return attached_->Finish(); }
  void Vanish() { attachment_->TryCancel(); }
  const v1::AttachResponse& slot() const { return slot_; }

  // `spec` is a CallSpec as text. The input goes in pieces that split elements.
  Result Run(const std::string& spec, const Ints& input = {}, size_t piece = 999'999,
             absl::Duration limit = kPatience) {
    v1::RunRequest request = FirstMessage(spec);
    const auto context = NewContext(limit);
    const auto stream = stub_->Run(context.get());
    const std::string bytes(reinterpret_cast<const char*>(input.data()), input.size() * 4);
    for (size_t sent = 0; request.has_call() || sent < bytes.size(); sent += piece) {
      request.set_data(bytes.substr(sent, piece));
      stream->Write(request);
      request.clear_call();
    }
    stream->WritesDone();

    Result result;
    std::string output;
    for (v1::RunResponse response; stream->Read(&response);) {
      output += response.data();
      result.members.insert(result.members.end(), response.members().begin(),
                            response.members().end());
    }
    result.status = stream->Finish();
    result.values.resize(output.size() / 4);
    output.copy(reinterpret_cast<char*>(result.values.data()), output.size());
    for (const auto& [key, value] : context->GetServerTrailingMetadata()) {
      if (key == "ringmend-ranks") result.blamed.assign(value.data(), value.size());
    }
    return result;
  }

  // A call whose stream the test drives itself.
  struct OpenCall {
    std::unique_ptr<grpc::ClientContext> context;
    std::unique_ptr<grpc::ClientReaderWriter<v1::RunRequest, v1::RunResponse>> stream;
  };
  OpenCall Open(const std::string& spec) {
    OpenCall call{NewContext()};
    call.stream = stub_->Run(call.context.get());
    call.stream->Write(FirstMessage(spec));
    return call;
  }

  uint64_t Subgroup(const Ints& ranks) {
    v1::SubgroupRequest request;
    request.mutable_ranks()->Assign(ranks.begin(), ranks.end());
    v1::SubgroupResponse response;
    EXPECT_TRUE(Ask(&Stub::Subgroup, request, response).ok());
    return response.group();
  }
  grpc::Status Heartbeat() {
    v1::HeartbeatResponse response;
    return Ask(&Stub::Heartbeat, {}, response);
  }
  grpc::Status Close() {
    v1::CloseResponse response;
    return Ask(&Stub::Close, {}, response);
  }

 private:
  using Stub = v1::Collectives::Stub;

  v1::RunRequest FirstMessage(const std::string& spec) const {
    v1::RunRequest request;
    request.mutable_call()->set_session(slot_.session());
    EXPECT_TRUE(google::protobuf::TextFormat::MergeFromString(spec, request.mutable_call()));
    return request;
  }

  template <typename Request, typename Response>
  grpc::Status Ask(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&, Response*),
                   Request request, Response& response) {
    request.set_session(slot_.session());
    return ((*stub_).*method)(NewContext().get(), request, &response);
  }

  std::unique_ptr<grpc::ClientContext> NewContext(absl::Duration limit = kPatience) const {
    auto context = std::make_unique<grpc::ClientContext>();
    Sign(settings_, *context);
    context->set_wait_for_ready(true);
    context->set_deadline(absl::ToChronoTime(absl::Now() + limit));
    return context;
  }

  const Settings settings_;
  const std::unique_ptr<Stub> stub_;
  const std::unique_ptr<grpc::ClientContext> attachment_ = NewContext();
  std::unique_ptr<grpc::ClientReader<v1::AttachResponse>> attached_;
  v1::AttachResponse slot_;
};

class Plain : public testing::Test {
 protected:
  void Start(int ranks, SettingTexts settings = kNoVerdictOnSilence, bool heartbeats = false) {
    settings["token"] = "right";
    job_.emplace(ClusterOptions{.ranks = ranks, .settings = settings});
    for (int rank = 0; rank < ranks; ++rank) {
      job_->StartDaemon(rank);
      clients_.push_back(std::make_unique<Client>(job_->AddressOf(rank)));
    }
    for (const auto& client : clients_) client->Attach(heartbeats && client == clients_.back());
    for (const auto& client : clients_) ASSERT_TRUE(client->AwaitSeat().ok());
  }

  void OnEach(const std::function<void(Client&, int rank)>& body) {
    std::vector<std::future<void>> running;
    for (const auto& client : clients_) {
      running.push_back(
          std::async(std::launch::async, body, std::ref(*client), client->slot().rank()));
    }
  }

  void ExpectCleanEnd() {
    OnEach([](Client& client, int) {
      EXPECT_TRUE(client.Run("verb: 'barrier'").status.ok());
      EXPECT_TRUE(client.Close().ok());
      EXPECT_TRUE(client.AwaitEnd().ok());
    });
    for (int rank = 0; rank < job_->size(); ++rank) EXPECT_TRUE(job_->daemon(rank).Exits(0));
  }

  std::optional<Cluster> job_;
  std::vector<std::unique_ptr<Client>> clients_;
};

TEST_F(Plain, RunsEveryVerb) {
  ASSERT_NO_FATAL_FAILURE(Start(3));
  OnEach([](Client& client, int rank) {
    const auto run = [&](const std::string& spec, const Ints& input) {
      const Result result = client.Run(spec, input, 3);
      EXPECT_TRUE(result.status.ok()) << spec << ": " << result.status.error_message();
      return result.values;
    };
    const auto on_root = [rank](const auto& value) {
      return rank == 1 ? value : std::decay_t<decltype(value)>();
    };
    const std::string one = Int32("tensors", 1);
    EXPECT_EQ(run("verb: 'all_reduce' op: 'max'" + one + Int32("tensors", 0) + one, {rank, -rank}),
              (Ints{2, 0}));
    EXPECT_EQ(run("verb: 'reduce' root: 1" + one, {rank}), on_root(Ints{3}));
    EXPECT_EQ(run("verb: 'broadcast' root: 1" + one, on_root(Ints{7})),
              rank == 1 ? Ints{} : Ints{7});
    EXPECT_EQ(run("verb: 'all_gather'" + Int32("inputs", rank) + Int32("outputs", 0) +
                      Int32("outputs", 1) + Int32("outputs", 2),
                  Ints(rank, rank)),
              (Ints{1, 2, 2}));
    EXPECT_EQ(run("verb: 'reduce_scatter'" + Int32("inputs", 3) + Int32("outputs", 1), {0, 1, 2}),
              Ints{3 * rank});
    EXPECT_EQ(
        run("verb: 'gather' root: 1" + Int32("inputs", 1) + on_root(Int32("outputs", 3)), {rank}),
        on_root(Ints{0, 1, 2}));
    EXPECT_EQ(run("verb: 'scatter' root: 1" + on_root(Int32("inputs", 3)) + Int32("outputs", 1),
                  on_root(Ints{5, 6, 7})),
              Ints{5 + rank});
    EXPECT_EQ(run("verb: 'all_to_all'" + Int32("inputs", 3) + Int32("outputs", 3), Ints(3, rank)),
              (Ints{0, 1, 2}));
    if (rank == 1) return;
    const std::string group = absl::StrCat(" group: ", client.Subgroup({0, 2}), one);
    EXPECT_EQ(client.Run("verb: 'all_reduce'" + group, {1}).members, (Ints{0, 2}));
    EXPECT_EQ(rank == 0 ? run("verb: 'send' root: 2" + group, {9})
                        : run("verb: 'recv' root: -1" + group, {}),
              rank == 0 ? Ints{} : Ints{9});
  });
  ExpectCleanEnd();
}

TEST_F(Plain, ReducesMoreThanAMessageHolds) {
  ASSERT_NO_FATAL_FAILURE(Start(2));
  Ints input(2'500'001);
  std::iota(input.begin(), input.end(), 0);
  Ints sum = input;
  for (int32_t& value : sum) value *= 2;
  OnEach([&](Client& client, int) {
    EXPECT_TRUE(client.Run("verb: 'all_reduce'" + Int32("tensors", input.size()), input).values ==
                sum);
  });
  ExpectCleanEnd();
}

TEST_F(Plain, RefusesBadRequestsAndCarriesOn) {
  ASSERT_NO_FATAL_FAILURE(Start(2));
  Client& client = *clients_[0];
  const std::string two = "verb: 'all_reduce'" + Int32("tensors", 2);
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"verb: 'allreduce'", "all_reduce, broadcast"},
      {two + " op: 'mean'", "mean"},
      {two + " op: 'avg'", "avg"},
      {two + " group: 5", "group"},
      {two + " timeout_seconds: nan", "timeout_seconds"},
      {two, "reads 8 bytes on rank 0, but got 4"},
      {"verb: 'barrier'", "but got more"},
      {"verb: 'all_reduce'" + Int32("inputs", 1), "takes `tensors`"},
      {"verb: 'all_reduce' tensors { dtype: 'int32' shape: -1 }", "negative"},
      {"verb: 'all_reduce' tensors { dtype: 'int' }", "int"},
      {"verb: 'broadcast' root: 2" + Int32("tensors", 1), "2"},
  };
  for (const auto& [spec, text] : cases) {
    EXPECT_TRUE(Fails(client.Run(spec, {1}).status, grpc::INVALID_ARGUMENT, text)) << spec;
  }
  EXPECT_TRUE(Fails(client.Run("verb: 'all_reduce'" + Int32("tensors", 1UL << 40)).status,
                    grpc::RESOURCE_EXHAUSTED, "4 GiB"));
  EXPECT_TRUE(
      Fails(client.Run(two, Ints(2 << 20), 8 << 20).status, grpc::RESOURCE_EXHAUSTED, "larger"));
  EXPECT_TRUE(
      Fails(client.Run("verb: 'barrier' session: 1").status, grpc::PERMISSION_DENIED, "session"));

  Client stranger(job_->AddressOf(0), "wrong");
  stranger.Attach();
  for (const grpc::Status& status :
       {stranger.AwaitSeat(), stranger.Run("").status, stranger.Close(), stranger.Heartbeat()}) {
    EXPECT_TRUE(Fails(status, grpc::UNAUTHENTICATED, "token"));
  }
  Client second(job_->AddressOf(0));
  second.Attach();
  EXPECT_TRUE(Fails(second.AwaitSeat(), grpc::FAILED_PRECONDITION, "already"));
  ExpectCleanEnd();
}

TEST_F(Plain, ThatDisconnectsIsLost) {
  ASSERT_NO_FATAL_FAILURE(Start(2));
  clients_[1]->Vanish();
  const Result result = clients_[0]->Run("verb: 'barrier'");
  EXPECT_TRUE(Fails(result.status, grpc::UNAVAILABLE, "disconnected"));
  EXPECT_EQ(result.blamed, "1");
  EXPECT_TRUE(job_->daemon(1).Exits(1));
}

TEST_F(Plain, ThatCancelsACallLeaves) {
  ASSERT_NO_FATAL_FAILURE(Start(2));
  EXPECT_FALSE(clients_[1]->Run("verb: 'barrier'", {}, 1, absl::Seconds(2)).status.ok());
  EXPECT_TRUE(job_->daemon(0).Prints("lost rank 1"));
}

TEST_F(Plain, ThatCancelsWhileTheOutputComesLeaves) {
  ASSERT_NO_FATAL_FAILURE(Start(2));
  const std::string spec = "verb: 'broadcast' root: 0" + Int32("tensors", 8 << 20);
  const Client::OpenCall call = clients_[1]->Open(spec);
  call.stream->WritesDone();
  ASSERT_TRUE(clients_[0]->Run(spec, Ints(8 << 20)).status.ok());
  v1::RunResponse response;
  ASSERT_TRUE(call.stream->Read(&response));
  call.context->TryCancel();
  EXPECT_TRUE(job_->daemon(0).Prints("cancelled a call that had begun"));
}

TEST_F(Plain, RefusesACallThatCouldOvertakeAnother) {
  ASSERT_NO_FATAL_FAILURE(Start(2));
  for (const std::string verb : {"verb: 'all_reduce'", "verb: 'send' root: 1"}) {
    // Neither has its input, so the one that came first waits for it, and the other is refused.
    const std::string spec = verb + Int32("tensors", 1);
    std::array calls = {clients_[0]->Open(spec), clients_[0]->Open(spec)};
    std::atomic<int> refused = 0;
    const auto await = [&](int own) {
      v1::RunResponse response;
      calls[own].stream->Read(&response);
      refused += Fails(calls[own].stream->Finish(), grpc::INVALID_ARGUMENT, "is pending") ? 1 : 0;
      calls[1 - own].context->TryCancel();
    };
    auto other = std::async(std::launch::async, await, 1);
    await(0);
    other.wait();
    EXPECT_EQ(refused, 1) << verb;
  }
}

TEST_F(Plain, GoesOnAmongTheSurvivors) {
  ASSERT_NO_FATAL_FAILURE(Start(3, {{"on-failure", "continue"}}));
  job_->daemon(2).Kill();
  clients_.pop_back();
  OnEach([](Client& client, int rank) {
    const std::string gather = "verb: 'all_gather'" + Int32("inputs", 1);
    EXPECT_EQ(client.Run(gather + Int32("outputs", 3), {rank}).blamed, "2");
    EXPECT_EQ(client.Run(gather + Int32("outputs", 2), {rank}).values, (Ints{0, 1}));
    EXPECT_EQ(client.Run("verb: 'sync'" + Int32("tensors", 1), {rank}).members, (Ints{0, 1}));
  });
}

TEST_F(Plain, ThatStopsItsHeartbeatsIsLost) {
  ASSERT_NO_FATAL_FAILURE(Start(2, {{"failure-timeout", "2s"}}, /*heartbeats=*/true));
  for (int beat = 0; beat < 30; ++beat) {
    ASSERT_TRUE(clients_[1]->Heartbeat().ok());
    absl::SleepFor(absl::Milliseconds(100));
  }
  EXPECT_TRUE(Fails(clients_[0]->Run("verb: 'barrier'").status, grpc::UNAVAILABLE, "no heartbeat"));
}

TEST(HealthService, StopsServingOnceTheJobHasFailed) {
  Cluster job({.ranks = 2, .hosting = Hosting::kEmbedded});
  job.Start({"init", "pause"});
  ASSERT_TRUE(job.AllPrint("paused"));
  grpc::GenericStub stub(MakeChannel({}, job.AddressOf(0)));
  const auto check = [&] {
    grpc::ClientContext context;
    const grpc::Slice empty;
    const grpc::ByteBuffer request(&empty, 1);
    grpc::ByteBuffer response;
    std::promise<void> done;
    stub.UnaryCall(&context, "/grpc.health.v1.Health/Check", {}, &request, &response,
                   [&](const grpc::Status&) { done.set_value(); });
    done.get_future().wait();
    grpc::Slice bytes;
    return response.DumpToSingleSlice(&bytes).ok() ? std::string(bytes.begin(), bytes.end()) : "";
  };
  EXPECT_EQ(check(), "\x08\x01");  // SERVING
  job.trainer(1).Kill();
  EXPECT_TRUE(Eventually([&] { return check() == "\x08\x02"; }));  // NOT_SERVING
}

TEST_F(Plain, IsToldWhenItsDaemonIsStopped) {
  ASSERT_NO_FATAL_FAILURE(Start(2));
  auto pending = std::async(std::launch::async, [&] {
    return clients_[0]->Run("verb: 'barrier' timeout_seconds: 40", {}, 1, absl::Seconds(5));
  });
  job_->daemon(0).Signal(SIGTERM);
  EXPECT_FALSE(clients_[0]->AwaitEnd().ok());
  EXPECT_TRUE(job_->daemon(0).Exits(1));
  const grpc::Status status = pending.get().status;
  // The call may also come after the daemon has stopped.
  EXPECT_TRUE(status.error_code() == grpc::ABORTED || status.error_code() == grpc::UNAVAILABLE)
      << status.error_message();
}

}  // namespace
}  // namespace ringmend::test
