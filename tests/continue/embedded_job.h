// A job under on-failure=continue whose ranks are all embedded in the test's process.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <numeric>
#include <optional>
#include <thread>
#include <vector>

#include "ringmend/ringmend.h"
#include "tests/continue/survivors.h"

namespace ringmend::test {

class EmbeddedJob : public testing::Test {
 protected:
  void Start(const SettingTexts& settings = {}, int size = 3) {
    job_.emplace(ClusterOptions{.ranks = size, .settings = Continuing(settings)});
    std::vector<int> ranks(size);
    std::iota(ranks.begin(), ranks.end(), 0);
    Together(ranks, [&](int rank) { Join(rank); });
  }
  void Join(int rank) { groups_[rank] = Init(job_->SettingsOf(rank)).value(); }
  void Lose(int rank) {
    group(rank).Abort("the test said so");
    groups_[rank].reset();
  }
  Group& group(int rank) { return groups_[rank].value(); }

  static void Together(const std::vector<int>& ranks, const std::function<void(int)>& body) {
    std::vector<std::jthread> threads;
    for (const int rank : ranks) threads.emplace_back(body, rank);
  }

  std::optional<Cluster> job_;
  std::vector<std::optional<Group>> groups_{8};
};

}  // namespace ringmend::test
