// Init and Connect, which choose a backend.
#include <cstdlib>
#include <string>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "client/daemon/daemon_backend.h"
#include "client/embedded/embedded.h"
#include "client/group_impl.h"
#include "collectives/base/errors.h"
#include "ringmend/ringmend.h"
#include "server/bootstrap/cluster.h"
#include "server/config/settings.h"

namespace ringmend {
namespace {

constexpr std::string_view kScheme = "unix:";

// Validates the settings of a daemon's client. Rank and peers are the daemon's, so placeholders
// stand in for them.
absl::StatusOr<Settings> ParseClientSettings(SettingTexts texts) {
  for (const SettingSpec& spec : SettingSpecs()) {
    if (spec.per_rank) texts.erase(std::string(spec.name));
  }
  texts.erase("min-workers");
  texts.erase("on-timeout");
  texts["rank"] = "0";
  texts["peers"] = "127.0.0.1:1";
  return ParseSettings(texts);
}

}  // namespace

absl::StatusOr<Group> Init(const Options& options) {
  const char* daemon = std::getenv("RINGMEND_WORKER");
  if (daemon != nullptr && *daemon != '\0') return Connect(daemon, options);
  RINGMEND_ASSIGN(Settings settings, ResolveSettings(options));
  return Group::Impl::CreateWorld(StartEmbedded(std::move(settings)));
}

absl::StatusOr<Group> Connect(std::string_view address, const Options& options) {
  if (!address.starts_with(kScheme)) {
    return absl::InvalidArgumentError(
        absl::StrCat("the daemon's address \"", absl::CEscape(std::string(address)),
                     "\" must be unix:PATH or unix:@NAME, as given to its --socket"));
  }
  const SettingTexts texts = WithEnvironment(options);
  RINGMEND_ASSIGN(const Settings own, ParseClientSettings(texts));
  return Group::Impl::CreateWorld(
      ConnectDaemon(std::string(address.substr(kScheme.size())), texts, own.join_timeout));
}

}  // namespace ringmend
