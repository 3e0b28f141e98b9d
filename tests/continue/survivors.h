// Helpers for jobs of the trainer in survivor.cc.
#pragma once

#include <csignal>
#include <string>

#include "tests/support/cluster.h"

namespace ringmend::test {

inline SettingTexts Continuing(SettingTexts settings = {}) {
  settings.emplace("on-failure", "continue");
  settings.emplace("failure-timeout", "2s");
  return settings;
}

inline void StartSurvivor(Cluster& job, int rank, const Command& arguments = {},
                          const Environment& variables = {}) {
  if (job.HasDaemon(rank)) job.StartDaemon(rank, variables);
  job.StartTrainer(rank, Command{RINGMEND_SURVIVOR} + arguments, variables);
}

inline testing::AssertionResult StartSurvivors(Cluster& job, const Command& arguments = {}) {
  for (int rank = 0; rank < job.size(); ++rank) StartSurvivor(job, rank, arguments);
  return job.AllPrint("\nstep ");
}

}  // namespace ringmend::test
