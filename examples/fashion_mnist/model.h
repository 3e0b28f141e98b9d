// A perceptron with one hidden layer. Its weights are one flat array, and so is a gradient.
#pragma once

#include <cstdint>
#include <vector>

#include "dataset.h"

using Weights = std::vector<float>;

Weights RandomWeights(uint32_t seed);

int Predict(const Weights& weights, const Image& image);

// Adds the gradient of one example's cross-entropy loss to `gradient`, and returns that loss.
float AddGradient(const Weights& weights, const Image& image, int label, Weights& gradient);
