// Fashion-MNIST (Zalando Research, MIT licence): greyscale pictures of ten kinds of clothing.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

inline constexpr int kPixels = 28 * 28;
inline constexpr int kClasses = 10;

using Image = std::array<uint8_t, kPixels>;

struct Dataset {
  std::vector<Image> images;
  std::vector<uint8_t> labels;
};

// Reads the two files whose paths start with `prefix`, such as "FOLDER/train" or "FOLDER/t10k".
absl::StatusOr<Dataset> LoadDataset(const std::string& prefix);
