// `ringmend status`: asks one worker how its job is doing.
#pragma once

#include <string>

#include "server/config/settings.h"

namespace ringmend {

struct StatusOptions {
  std::string address;  // If empty, the first of the job's peers that answers.
  bool json = false;
  bool watch = false;
  std::string trace;  // The file that gets the worker's recent calls, in place of a status.
  SettingTexts settings;
};

// INVALID_ARGUMENT is about the options. With `watch`, it returns only on an error.
absl::Status ShowStatus(const StatusOptions& options);

}  // namespace ringmend
