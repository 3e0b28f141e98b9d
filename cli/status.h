// `ringmend status`: prints one worker's view of its job.
#pragma once

#include <string>

#include "server/config/settings.h"

namespace ringmend {

struct StatusOptions {
  std::string address;  // If empty, the first of the job's peers that answers.
  bool json = false;
  bool watch = false;
  std::string trace;  // If set, save the worker's recent calls to this file and print nothing.
  SettingTexts settings;
};

// INVALID_ARGUMENT means a bad option. With `watch`, it returns only on an error.
absl::Status ShowStatus(const StatusOptions& options);

}  // namespace ringmend
