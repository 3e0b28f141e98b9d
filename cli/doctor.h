// `ringmend doctor`: what would keep a job from starting on this host, and how to fix it.
#pragma once

#include "server/config/settings.h"

namespace ringmend {

// Prints a line for each finding. It joins no job, so it may also run beside one.
// Returns the exit code: 1 if it found a problem, and 0 if it has only notes.
int RunDoctor(const SettingTexts& given);

}  // namespace ringmend
