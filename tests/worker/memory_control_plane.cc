#include "tests/worker/memory_control_plane.h"

#include <condition_variable>
#include <deque>
#include <future>
#include <thread>

#include "server/control/control_plane.h"
#include "server/monitoring/inspector.h"

namespace ringmend {
namespace {

class MemoryControlPlane;

// The workers that are plugged in, by address. One lock guards it and their task queues.
std::mutex network_mutex;
std::map<std::string, MemoryControlPlane*> network;

class MemoryControlPlane final : public ControlPlane, private Prober::Network, private Messenger {
 public:
  MemoryControlPlane(const Settings& settings, const PeerInfo& own, Listener& listener)
      : settings_(settings),
        own_(own),
        listener_(listener),
        prober_(settings, own.identity(), directory_, *this, listener) {}

  absl::Status Serve(const std::vector<grpc::Service*>& /*services*/) override {
    thread_ = std::thread([this] { RunTasks(); });
    const std::lock_guard lock(network_mutex);
    network[own_.address] = this;
    return absl::OkStatus();
  }

  absl::StatusOr<PeerTable> Join(Waiter& waiter) override {
    PeerTable members;
    while (!(members = FindJob())) RINGMEND_TRY(waiter.Sleep({}, absl::Milliseconds(1)));
    prober_.SetMembers(members);
    return members;
  }

  void SetServing(bool /*serving*/) override {}
  Prober& prober() override { return prober_; }
  Messenger& messenger() override { return *this; }
  std::unique_ptr<Link> Dial(const PeerInfo& /*peer*/, const LinkHello& /*hello*/) override {
    std::abort();  // All workers share a host, and so use shm.
  }
  void Flush() override { prober_.Flush(settings_.failure_timeout); }

  void Stop(std::shared_ptr<void> /*services*/) override {
    prober_.Stop();
    {
      const std::lock_guard lock(network_mutex);
      if (IsPluggedIn()) network.erase(own_.address);
      stopping_ = true;
    }
    work_.notify_one();
    thread_.join();
  }

 private:
  using Task = std::function<void(MemoryControlPlane&)>;

  bool IsPluggedIn() const {
    return network.contains(own_.address) && network[own_.address] == this;
  }

  // The members of a job that is running, or else all ranks once they are there.
  PeerTable FindJob() const {
    const std::lock_guard lock(network_mutex);
    std::vector<PeerInfo> peers;
    for (const std::string& address : settings_.peers) {
      if (!network.contains(address)) continue;
      if (PeerTable running = network[address]->directory_.members()) return running;
      peers.push_back(network[address]->own_);
    }
    return peers.size() == settings_.peers.size() ? std::make_shared<std::vector<PeerInfo>>(peers)
                                                  : nullptr;
  }

  // Runs `task` on the thread of the worker at `address`. False if either end is unplugged.
  bool Send(const std::string& address, Task task) {
    const std::lock_guard lock(network_mutex);
    if (!IsPluggedIn() || !network.contains(address)) return false;
    network[address]->tasks_.push_back(std::move(task));
    network[address]->work_.notify_one();
    return true;
  }

  void RunTasks() {
    std::unique_lock lock(network_mutex);
    while (true) {
      work_.wait(lock, [this] { return stopping_ || !tasks_.empty(); });
      if (stopping_) return;
      const Task task = std::move(tasks_.front());
      tasks_.pop_front();
      lock.unlock();
      task(*this);
      lock.lock();
    }
  }

  void SendProbe(const std::string& address, const Probe& probe, ProbeDone done) override {
    const bool sent = Send(address, [probe, done, from = own_](MemoryControlPlane& peer) {
      std::variant<ProbeReply, ProbeError> result = ProbeError{true, "another worker is there"};
      if (probe.to == peer.own_.identity()) result = peer.prober_.OnProbe(probe);
      peer.Send(from.address, [=](MemoryControlPlane& sender) {
        if (sender.own_.identity() == from.identity()) done(result);
      });
    });
    if (!sent) done(ProbeError{true, "connection refused"});
  }
  void Disconnect(const std::string& /*address*/) override {}
  void BreakLinks(Rank /*rank*/) override {}

  void PostReliably(Rank to, const Envelope& envelope) override {
    PostOnce(directory_.Find(to), envelope);
  }
  void PostOnce(const PeerInfo& to, const PeerMessage& message) override {
    Send(to.address, [from = own_.rank, message](MemoryControlPlane& peer) {
      peer.listener_.OnMessage(from, message);
    });
  }

  std::map<int, CallProgress> Progress(GroupId group, const Members& members) override {
    std::map<int, CallProgress> begun;
    for (const int rank : members) {
      const auto reply = std::make_shared<std::promise<CallProgress>>();
      std::future<CallProgress> future = reply->get_future();
      const auto ask = [=](MemoryControlPlane& peer) {
        reply->set_value(peer.listener_.ProgressIn(group));
      };
      if (Send(settings_.peers[rank], ask) &&
          future.wait_for(std::chrono::seconds(5)) == std::future_status::ready) {
        begun[rank] = future.get();
      }
    }
    return begun;
  }

  const Settings& settings_;
  const PeerInfo own_;
  Listener& listener_;
  PeerDirectory directory_{settings_.peers};
  std::deque<Task> tasks_;
  std::condition_variable work_;
  bool stopping_ = false;
  std::thread thread_;
  Prober prober_;
};

// Reads all that the real Inspector reads, over and over, so that a race with it shows.
class PollingInspector final : public Inspector {
 public:
  explicit PollingInspector(std::function<void()> read) : read_(std::move(read)) {}

  grpc::Service* service() override { return nullptr; }
  absl::Status Start() override {
    thread_ = std::thread([this] {
      while (waiter_.Sleep({}, absl::Milliseconds(2)).ok()) read_();
    });
    return absl::OkStatus();
  }
  void Stop() override {
    waiter_.Abort(absl::CancelledError("stopped"));
    thread_.join();
  }

 private:
  const std::function<void()> read_;
  Waiter waiter_;
  std::thread thread_;
};

}  // namespace

std::unique_ptr<ControlPlane> ControlPlane::Create(const Settings& settings, const PeerInfo& own,
                                                   Listener& listener) {
  return std::make_unique<MemoryControlPlane>(settings, own, listener);
}

std::unique_ptr<Inspector> Inspector::Create(const Settings& /*settings*/, ControlPlane& control,
                                             const ConnectionManager& /*connections*/,
                                             const FlightRecorder& recorder,
                                             std::function<WorkerStatus()> worker_status) {
  return std::make_unique<PollingInspector>(
      [&control, &recorder, worker_status = std::move(worker_status)] {
        control.prober().Health();
        recorder.totals();
        for (const std::shared_ptr<ProcessGroup>& group : worker_status().groups) {
          group->Pending();
          worker_status().progress(group->id());
          group->members();
        }
      });
}

void test::Unplug(const std::string& address) {
  const std::lock_guard lock(network_mutex);
  network.erase(address);
}

}  // namespace ringmend
