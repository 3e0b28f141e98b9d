#include "server/bootstrap/environment.h"

#include <unistd.h>

#include <array>
#include <climits>
#include <cstdlib>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"

namespace ringmend {

std::string Variable(const char* name) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::string(absl::StripAsciiWhitespace(text)) : "";
}

bool IsOwnHostName(absl::string_view host) {
  std::array<char, HOST_NAME_MAX + 1> own{};
  gethostname(own.data(), own.size() - 1);
  const std::string name = absl::AsciiStrToLower(own.data());
  return host == name || absl::StartsWith(host, name + ".") ||
         absl::StartsWith(name, absl::StrCat(host, "."));
}

std::string SlurmLaunchId(int tasks) {
  const std::string step = Variable("SLURM_STEP_ID");
  if (step.empty() || Variable("SLURM_STEP_NUM_TASKS") != absl::StrCat(tasks)) return "";
  return "Slurm step " + step;
}

void FillJobId(const std::string& launch_id, Settings& settings) {
  if (!settings.job_id.job.empty()) return;
  settings.job_id.launch = launch_id;
  for (const char* name : {"SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID"}) {
    if (settings.job_id.job.empty()) settings.job_id.job = Variable(name);
  }
}

}  // namespace ringmend
