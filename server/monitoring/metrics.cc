#include "server/monitoring/metrics.h"

#include <prometheus/exposer.h>
#include <prometheus/metric_family.h>

#include <algorithm>
#include <cmath>
#include <exception>
#include <utility>

#include "collectives/base/bytes.h"
#include "server/config/address.h"

namespace ringmend {
namespace {

using prometheus::ClientMetric;
using prometheus::MetricFamily;
using prometheus::MetricType;

// Calls keep plain totals, so that they pay for no more than that, and a scrape turns them into
// metrics.
class Collector final : public prometheus::Collectable {
 public:
  Collector(int rank, std::function<MetricsSnapshot()> read)
      : rank_(rank), read_(std::move(read)) {}

  std::vector<MetricFamily> Collect() const override {
    const MetricsSnapshot snapshot = read_();
    MetricFamily seconds{"ringmend_call_seconds", "Time from a call's start to its end.",
                         MetricType::Histogram};
    MetricFamily bytes{"ringmend_call_bytes_total", "Size of the tensors of calls that succeeded.",
                       MetricType::Counter};
    MetricFamily failures{"ringmend_call_failures_total", "Calls that failed.",
                          MetricType::Counter};
    for (size_t verb = 0; verb < snapshot.calls.size(); ++verb) {
      const FlightRecorder::Totals& totals = snapshot.calls[verb];
      const ClientMetric::Label label{"verb", std::string(NameOf(static_cast<Verb>(verb)))};
      Add(seconds, 0, {label}).histogram = HistogramOf(totals);
      Add(bytes, totals.bytes, {label});
      Add(failures, totals.failures, {label});
    }
    MetricFamily members{"ringmend_members", "Ranks that are in the job.", MetricType::Gauge};
    MetricFamily losses{"ringmend_losses_total", "Ranks that the job has lost.",
                        MetricType::Counter};
    MetricFamily epoch{"ringmend_epoch", "Counts memberships, from 1.", MetricType::Gauge};
    Add(members, snapshot.members);
    Add(losses, snapshot.losses);
    Add(epoch, snapshot.epoch);
    return {seconds,
            bytes,
            failures,
            members,
            losses,
            epoch,
            ByPeer({"ringmend_peer_wait_seconds_total", "Time for which calls slept on a link.",
                    MetricType::Counter},
                   snapshot.waited),
            ByPeer({"ringmend_peer_round_trip_seconds", "Round trip of the last probe.",
                    MetricType::Gauge},
                   snapshot.round_trip)};
  }

 private:
  static ClientMetric::Histogram HistogramOf(const FlightRecorder::Totals& totals) {
    ClientMetric::Histogram histogram{.sample_sum =
                                          std::chrono::duration<double>(totals.time).count()};
    for (size_t i = 0; i < totals.buckets.size(); ++i) {
      histogram.sample_count += totals.buckets[i];
      histogram.bucket.push_back({histogram.sample_count, std::pow(4.0, i) / 1e6});
    }
    histogram.bucket.back().upper_bound = INFINITY;
    return histogram;
  }

  ClientMetric& Add(MetricFamily& family, double value,
                    std::vector<ClientMetric::Label> labels = {}) const {
    labels.insert(labels.begin(), {"rank", absl::StrCat(rank_)});
    return family.metric.emplace_back(ClientMetric{std::move(labels), {value}, {value}});
  }

  MetricFamily ByPeer(MetricFamily family, const std::map<int, absl::Duration>& values) const {
    for (const auto& [peer, value] : values) {
      Add(family, absl::ToDoubleSeconds(value), {{"peer", absl::StrCat(peer)}});
    }
    return family;
  }

  const int rank_;
  const std::function<MetricsSnapshot()> read_;
};

struct Endpoint {
  std::shared_ptr<Collector> collector;
  std::optional<prometheus::Exposer> exposer;
};

}  // namespace

absl::StatusOr<std::shared_ptr<void>> ServeMetrics(const Settings& settings,
                                                   std::function<MetricsSnapshot()> read) {
  const Address address = ParseAddress(settings.metrics).value_or(Address());
  const absl::StatusOr<std::vector<std::string>> hosts = Resolve(address.host);
  if (!hosts.ok())
    return absl::InvalidArgumentError(absl::StrCat("metrics: ", hosts.status().message()));
  const std::string host = *std::ranges::min_element(*hosts);  // IPv4 before ::1.
  const bool is_guarded = !IsLoopback(host) && !settings.insecure;
  // It speaks plain HTTP, in which the token would undo TLS.
  if (is_guarded && (settings.token.empty() || !settings.tls_cert.empty())) {
    return absl::InvalidArgumentError(
        absl::StrCat("metrics: beyond loopback, ", settings.metrics,
                     " needs a token and no TLS; use a loopback address, or set insecure to let "
                     "anyone read it"));
  }

  auto endpoint = std::make_shared<Endpoint>();
  endpoint->collector = std::make_shared<Collector>(settings.rank, std::move(read));
  try {
    endpoint->exposer.emplace(Address{host, address.port}.ToString());
  } catch (const std::exception&) {
    return absl::FailedPreconditionError(absl::StrCat(
        "metrics: cannot listen on ", settings.metrics, "; it is in use, or not this host's"));
  }
  if (is_guarded) {
    endpoint->exposer->RegisterAuth(
        [token = settings.token](const std::string& /*user*/, const std::string& password) {
          return SecretsEqual(password, token);
        });
  }
  endpoint->exposer->RegisterCollectable(endpoint->collector);
  return endpoint;
}

}  // namespace ringmend
