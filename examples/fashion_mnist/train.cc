// Data-parallel training. Each rank takes its share of a batch, and an all-reduce sums the
// gradients, so that every rank makes the same update.
//
//   ringmend run -n 4 -- fashion_mnist --epochs 2
//   ringmend run -n 4 --on-failure continue --on-timeout evict --respawn 1 -- fashion_mnist
#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/types/span.h"
#include "dataset.h"
#include "model.h"
#include "ringmend/ringmend.h"

ABSL_FLAG(std::string, data, "/usr/share/datasets/fashion-mnist", "Folder of the four .gz files");
ABSL_FLAG(uint32_t, epochs, 2, "Passes over the training set");

namespace {

constexpr size_t kBatch = 100;  // Over all ranks.
constexpr size_t kStepsPerReport = 200;
constexpr float kFirstLearningRate = 0.2F;

ringmend::Tensor View(absl::Span<float> values) {
  return {values.data(), ringmend::DType::kFloat32, {std::ssize(values)}};
}

absl::Status Train(ringmend::Group& group, const Dataset& data, Weights& weights) {
  const size_t steps = absl::GetFlag(FLAGS_epochs) * data.images.size() / kBatch;
  Weights gradient;
  float recent_loss = 0;
  for (size_t step = 0; step < steps; ++step) {
    // A respawned rank receives the weights and the step here. For the others it is a barrier.
    const auto synced = group.Sync({View(absl::MakeSpan(weights)),
                                    {&step, ringmend::DTypeOf<size_t>(), {1}},
                                    View({&recent_loss, 1})});
    if (!synced.ok()) return synced.status();

    gradient.assign(weights.size(), 0);
    std::array<float, 2> totals{};
    auto& [loss, examples] = totals;
    for (size_t i = group.index(); i < kBatch; i += group.size(), ++examples) {
      const size_t example = (step * kBatch + i) % data.images.size();
      loss += AddGradient(weights, data.images[example], data.labels[example], gradient);
    }

    const auto outcome =
        group.AllReduce({View(absl::MakeSpan(gradient)), View(absl::MakeSpan(totals))});
    if (!outcome.ok()) return outcome.status();

    const float rate = kFirstLearningRate * static_cast<float>(steps - step) / steps / examples;
    for (size_t i = 0; i < weights.size(); ++i) weights[i] -= rate * gradient[i];

    recent_loss += loss / examples / kStepsPerReport;
    if ((step + 1) % kStepsPerReport != 0) continue;
    if (group.index() == 0) {
      std::printf("step %zu of %zu: loss %.3f on %d ranks\n", step + 1, steps, recent_loss,
                  group.size());
    }
    recent_loss = 0;
  }
  return absl::OkStatus();
}

absl::Status Evaluate(ringmend::Group& group, const Dataset& data, const Weights& weights) {
  std::array<int64_t, 2> totals{};
  auto& [right, examples] = totals;
  for (size_t i = group.index(); i < data.images.size(); i += group.size(), ++examples) {
    right += Predict(weights, data.images[i]) == data.labels[i] ? 1 : 0;
  }
  if (const auto outcome = group.AllReduce(totals); !outcome.ok()) return outcome.status();
  if (group.index() == 0) std::printf("test accuracy %.2f%%\n", 100.0 * right / examples);
  return absl::OkStatus();
}

absl::Status CompareWeights(ringmend::Group& group, const Weights& weights) {
  Weights first = weights;
  const int root = group.members()[0];
  if (const auto outcome = group.Broadcast(first, root); !outcome.ok()) return outcome.status();
  if (std::memcmp(first.data(), weights.data(), weights.size() * sizeof(float)) != 0) {
    return absl::DataLossError("the weights differ from the first rank's");
  }
  std::printf("all %zu weights have the same bits as on rank %d\n", weights.size(), root);
  return absl::OkStatus();
}

absl::Status Run() {
  const absl::StatusOr<Dataset> training = LoadDataset(absl::GetFlag(FLAGS_data) + "/train");
  if (!training.ok()) return training.status();
  const absl::StatusOr<Dataset> test = LoadDataset(absl::GetFlag(FLAGS_data) + "/t10k");
  if (!test.ok()) return test.status();

  absl::StatusOr<ringmend::Group> group = ringmend::Init();
  if (!group.ok()) return group.status();

  Weights weights = RandomWeights(/*seed=*/1);  // The same on every rank.
  absl::Status status = Train(*group, *training, weights);
  if (status.ok()) status = Evaluate(*group, *test, weights);
  if (status.ok()) status = CompareWeights(*group, weights);
  return status;
}

}  // namespace

int main(int argc, char** argv) {
  absl::ParseCommandLine(argc, argv);
  std::setvbuf(stdout, nullptr, _IOLBF, 0);  // Progress shows through a launcher's pipe.
  const absl::Status status = Run();
  if (status.ok()) return EXIT_SUCCESS;
  std::fprintf(stderr, "training stopped: %s\n", std::string(status.message()).c_str());
  return EXIT_FAILURE;
}
