#include "model.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

namespace {

constexpr int kHidden = 64;

// Where each layer starts among the weights. A layer has a row for each input, then one of biases.
constexpr int kHiddenLayer = 0;
constexpr int kHiddenBiases = kHiddenLayer + kPixels * kHidden;
constexpr int kOutputLayer = kHiddenBiases + kHidden;
constexpr int kOutputBiases = kOutputLayer + kHidden * kClasses;
constexpr int kWeightCount = kOutputBiases + kClasses;

constexpr float kPixelScale = 1.0F / 255;

struct Activations {
  std::array<float, kHidden> hidden{};
  std::array<float, kClasses> scores{};
};

template <int kCount>
void AddScaled(float* sum, float scale, const float* values) {
  if (scale == 0) return;  // Half of the pixels are black.
  for (int i = 0; i < kCount; ++i) sum[i] += scale * values[i];
}

Activations Forward(const Weights& weights, const Image& image) {
  Activations out;
  AddScaled<kHidden>(out.hidden.data(), 1, &weights[kHiddenBiases]);
  for (int p = 0; p < kPixels; ++p) {
    AddScaled<kHidden>(out.hidden.data(), image[p] * kPixelScale,
                       &weights[kHiddenLayer + p * kHidden]);
  }
  AddScaled<kClasses>(out.scores.data(), 1, &weights[kOutputBiases]);
  for (int h = 0; h < kHidden; ++h) {
    out.hidden[h] = std::max(out.hidden[h], 0.0F);
    AddScaled<kClasses>(out.scores.data(), out.hidden[h], &weights[kOutputLayer + h * kClasses]);
  }
  return out;
}

}  // namespace

Weights RandomWeights(uint32_t seed) {
  std::mt19937 random(seed);
  std::normal_distribution<float> normal(0, 0.05F);
  Weights weights(kWeightCount);
  for (float& weight : weights) weight = normal(random);
  return weights;
}

int Predict(const Weights& weights, const Image& image) {
  const auto scores = Forward(weights, image).scores;
  return static_cast<int>(std::ranges::max_element(scores) - scores.begin());
}

float AddGradient(const Weights& weights, const Image& image, int label, Weights& gradient) {
  auto [hidden, error] = Forward(weights, image);
  const float top = std::ranges::max(error);
  for (float& score : error) score = std::exp(score - top);
  const float total = std::accumulate(error.begin(), error.end(), 0.0F);
  for (float& score : error) score /= total;
  const float loss = -std::log(error[label]);
  error[label] -= 1;

  std::array<float, kHidden> hidden_error{};
  AddScaled<kClasses>(&gradient[kOutputBiases], 1, error.data());
  for (int h = 0; h < kHidden; ++h) {
    if (hidden[h] == 0) continue;
    const int row = kOutputLayer + h * kClasses;
    AddScaled<kClasses>(&gradient[row], hidden[h], error.data());
    hidden_error[h] = std::inner_product(error.begin(), error.end(), &weights[row], 0.0F);
  }
  AddScaled<kHidden>(&gradient[kHiddenBiases], 1, hidden_error.data());
  for (int p = 0; p < kPixels; ++p) {
    AddScaled<kHidden>(&gradient[kHiddenLayer + p * kHidden], image[p] * kPixelScale,
                       hidden_error.data());
  }
  return loss;
}
