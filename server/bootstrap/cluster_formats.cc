#include "server/bootstrap/cluster_formats.h"

#include <algorithm>
#include <map>
#include <optional>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "collectives/base/errors.h"
#include "nlohmann/json.hpp"
#include "server/config/settings.h"

namespace ringmend {
namespace {

using Json = nlohmann::json;

constexpr size_t kMaxNameBytes = 253;  // The limit of DNS.
constexpr int kLastPort = 65535;
constexpr int kFirstUnprivilegedPort = 1024;

absl::Status TooManyRanks() { return Invalid("more than the limit of ", kMaxPeers, " ranks"); }

absl::Status CheckSize(absl::string_view text) {
  return text.size() > kMaxClusterBytes ? Invalid("larger than the limit of 1 MiB")
                                        : absl::OkStatus();
}

// Accepts only digits: no sign and no spaces.
std::optional<int> ParseNumber(absl::string_view text, int least, int most) {
  int number = 0;
  const bool read =
      std::ranges::all_of(text, absl::ascii_isdigit) && absl::SimpleAtoi(text, &number);
  return read && number >= least && number <= most ? std::optional(number) : std::nullopt;
}

bool IsName(absl::string_view name, absl::string_view punctuation = "-._") {
  return !name.empty() && name.size() <= kMaxNameBytes && std::ranges::all_of(name, [&](char c) {
    return absl::ascii_isalnum(c) || absl::StrContains(punctuation, c);
  });
}

// Collects the ranks' addresses, and rejects duplicates.
class PeerList {
 public:
  // `endpoint` is HOST or HOST:PORT. `where` names its line or field in errors.
  absl::Status Add(absl::string_view endpoint, int slots, const std::string& where);
  std::vector<std::string>& peers() { return peers_; }

 private:
  std::vector<std::string> peers_;
  std::map<std::string, std::string> origins_;
};

absl::Status PeerList::Add(absl::string_view endpoint, int slots, const std::string& where) {
  const bool bracketed = absl::StartsWith(endpoint, "[");
  const size_t colon = endpoint.find(':', bracketed ? endpoint.find(']') : 0);
  const absl::string_view host = endpoint.substr(0, colon);
  if (!bracketed && std::ranges::count(endpoint, ':') > 1 && IsName(endpoint, ":.%")) {
    return Invalid(where, ": put the IPv6 address ", Quoted(endpoint), " in brackets");
  }
  const bool named =
      bracketed ? absl::EndsWith(host, "]") && IsName(host.substr(1, host.size() - 2), ":.%-_")
                : IsName(host);
  const std::optional<int> port = colon == absl::string_view::npos
                                      ? kDefaultPort
                                      : ParseNumber(endpoint.substr(colon + 1), 1, kLastPort);
  if (!named || !port) return Invalid(where, ": ", Quoted(endpoint), " is not HOST or HOST:PORT");
  // In MPICH's host files, the number after the colon is a count of ranks and not a port.
  if (*port < kFirstUnprivilegedPort) {
    return Invalid(where, ": the port of ", Quoted(endpoint), " is below 1024; if it is a number ",
                   "of ranks, write slots=", *port);
  }
  if (*port + slots - 1 > kLastPort) return Invalid(where, ": the slots run past port 65535");
  if (peers_.size() + slots > kMaxPeers) return Invalid(where, ": ", TooManyRanks().message());
  for (int slot = 0; slot < slots; ++slot) {
    const std::string& peer = peers_.emplace_back(absl::StrCat(host, ":", *port + slot));
    const auto [origin, fresh] = origins_.emplace(absl::AsciiStrToLower(peer), where);
    if (!fresh) {
      return Invalid(origin->second, " and ", where, " both have ", peer,
                     "; each rank needs a port of its own");
    }
  }
  return absl::OkStatus();
}

// "08-10,3" is 08, 09, 10 and 3.
absl::StatusOr<std::vector<std::string>> ExpandRanges(absl::string_view ranges) {
  constexpr int kLargest = 999'999'999;
  std::vector<std::string> numbers;
  for (const absl::string_view range : absl::StrSplit(ranges, ',')) {
    const absl::string_view start = range.substr(0, range.find('-'));
    const std::optional<int> first = ParseNumber(start, 0, kLargest);
    const std::optional<int> last =
        start == range ? first : ParseNumber(range.substr(start.size() + 1), 0, kLargest);
    if (!first || !last || *last < *first || start.size() > kMaxNameBytes) {
      return Invalid(Quoted(range), " is not a number or an ascending range");
    }
    if (numbers.size() + (*last - *first) >= kMaxPeers) return TooManyRanks();
    for (int number = *first; number <= *last; ++number) {
      numbers.push_back(absl::StrFormat("%0*d", start.size(), number));
    }
  }
  return numbers;
}

// Takes one item, such as "rack[1-2]n[1,3]", off the front of `list`, up to its comma.
absl::StatusOr<std::vector<std::string>> ExpandItem(absl::string_view& list) {
  std::vector<std::string> names = {""};
  while (!list.empty() && list.front() != ',') {
    const bool ranged = list.front() == '[';
    const size_t end = ranged ? list.find(']') : std::min(list.find_first_of("[,"), list.size());
    if (end == absl::string_view::npos) return Invalid(Quoted(list), " has no closing bracket");
    RINGMEND_ASSIGN(const std::vector<std::string> endings,
                    ranged ? ExpandRanges(list.substr(1, end - 1))
                           : std::vector{std::string(list.substr(0, end))});
    if (names.size() * endings.size() > kMaxPeers) return TooManyRanks();
    for (const std::string& stem : std::exchange(names, {})) {
      for (const std::string& ending : endings) {
        names.push_back(stem + ending);
        if (!IsName(names.back())) return Invalid(Quoted(names.back()), " is not a host name");
      }
    }
    list.remove_prefix(ranged ? end + 1 : end);
  }
  if (names.front().empty()) return Invalid("a host name is empty");
  return names;
}

// Parses the words after the host: "slots=N", and Open MPI's "max_slots=N".
absl::StatusOr<int> SlotsIn(absl::string_view rest, const std::string& where) {
  const std::string spaced = absl::StrReplaceAll(rest, {{"=", " = "}});
  const std::vector<absl::string_view> words = absl::StrSplit(spaced, ' ', absl::SkipEmpty());
  std::optional<int> slots;
  std::optional<int> most;
  for (size_t i = 0; i < words.size(); i += 3) {
    const std::string key = absl::AsciiStrToLower(words[i]);
    std::optional<int>& count = key == "slots" ? slots : most;
    const bool known = key == "slots" || key == "max_slots" || key == "max-slots";
    if (!known || count || i + 2 >= words.size() || words[i + 1] != "=") {
      return Invalid(where, ": unexpected ", Quoted(words[i]), "; write HOST[:PORT] [slots=N]");
    }
    count = ParseNumber(words[i + 2], 1, kMaxPeers);
    if (!count) {
      return Invalid(where, ": ", key, " is ", Quoted(words[i + 2]), ", not a number from 1 to ",
                     kMaxPeers);
    }
  }
  return slots.value_or(most.value_or(1));
}

// Removes byte-order marks, and normalizes the non-breaking spaces, tabs and line endings that
// editors and web pages leave in text.
std::string NormalizeWhitespace(absl::string_view text) {
  return absl::StrReplaceAll(
      text, {{"\xef\xbb\xbf", ""}, {"\xc2\xa0", " "}, {"\t", " "}, {"\r\n", "\n"}, {"\r", "\n"}});
}

const Json& Field(const Json& object, std::string_view name) {
  static const Json kAbsent;
  return object.is_object() && object.contains(name) ? object.at(name) : kAbsent;
}

absl::Status AddJob(const Json& cluster, const std::string& job, PeerList& list,
                    std::vector<std::string>& tasks) {
  const Json& endpoints = Field(cluster, job);
  if (endpoints.is_null()) return absl::OkStatus();
  if (!endpoints.is_array()) return Invalid("cluster.", job, " is not a list of \"HOST:PORT\"");
  for (size_t index = 0; index < endpoints.size(); ++index) {
    const std::string where = absl::StrCat("cluster.", job, "[", index, "]");
    if (!endpoints[index].is_string()) return Invalid(where, " is not a string");
    const auto& endpoint = endpoints[index].get_ref<const std::string&>();
    RINGMEND_TRY(list.Add(absl::StripAsciiWhitespace(endpoint), /*slots=*/1, where));
    tasks.push_back(absl::StrCat("/job:", job, "/task:", index));
  }
  return absl::OkStatus();
}

absl::StatusOr<int> RankOfTask(const Json& config, const std::vector<std::string>& tasks) {
  const Json& type = Field(Field(config, "task"), "type");
  const Json& index = Field(Field(config, "task"), "index");
  if (!type.is_string()) return Invalid("task.type is missing, or is not a string");
  const std::string job =
      absl::AsciiStrToLower(absl::StripAsciiWhitespace(type.get<std::string>()));
  if (job != "chief" && job != "master" && job != "worker") {
    return Invalid("task.type is ", Quoted(job),
                   ", which has no rank: only the chief and the workers join the job");
  }
  // Scripts often write the index as a string, or as 1.0.
  if (!index.is_string() && !index.is_number()) return Invalid("task.index is not a number");
  const std::string written = index.is_string() ? index.get<std::string>() : index.dump();
  const int count = static_cast<int>(Field(Field(config, "cluster"), job).size());
  const std::optional<int> task =
      ParseNumber(absl::StripSuffix(absl::StripAsciiWhitespace(written), ".0"), 0, count - 1);
  if (!task) {
    return Invalid("task.index is ", Quoted(written), ", but cluster.", job, " has ", count,
                   count == 1 ? " task" : " tasks", ", counted from 0");
  }
  return std::ranges::find(tasks, absl::StrCat("/job:", job, "/task:", *task)) - tasks.begin();
}

}  // namespace

absl::StatusOr<std::vector<std::string>> ExpandNodeList(absl::string_view list) {
  RINGMEND_TRY(CheckSize(list));
  std::vector<std::string> names;
  do {
    RINGMEND_ASSIGN(const std::vector<std::string> more, ExpandItem(list));
    names.insert(names.end(), more.begin(), more.end());
    if (names.size() > kMaxPeers) return TooManyRanks();
  } while (absl::ConsumePrefix(&list, ","));
  return names;
}

absl::StatusOr<std::vector<int>> ExpandTaskCounts(absl::string_view counts) {
  std::vector<int> expanded;
  size_t total = 0;
  for (const absl::string_view item : absl::StrSplit(counts, ',')) {
    const absl::string_view head = item.substr(0, item.find('('));
    absl::string_view tail = head == item ? "(x1)" : item.substr(head.size());
    const bool formed = absl::ConsumePrefix(&tail, "(x") && absl::ConsumeSuffix(&tail, ")");
    const std::optional<int> tasks = ParseNumber(head, 0, kMaxPeers);
    const std::optional<int> nodes = ParseNumber(tail, 1, kMaxPeers);
    if (!formed || !tasks || !nodes) return Invalid(Quoted(item), " is not N or N(xM)");
    expanded.insert(expanded.end(), *nodes, *tasks);
    total += *tasks * *nodes;
    if (std::max(total, expanded.size()) > kMaxPeers) return TooManyRanks();
  }
  return expanded;
}

absl::StatusOr<std::vector<std::string>> ParseHostFile(absl::string_view text) {
  RINGMEND_TRY(CheckSize(text));
  if (absl::StrContains(text, '\0')) return Invalid("line 1: this is not UTF-8; save it as that");
  PeerList list;
  int number = 0;
  for (absl::string_view line : absl::StrSplit(NormalizeWhitespace(text), '\n')) {
    ++number;
    line = absl::StripAsciiWhitespace(line.substr(0, line.find('#')));
    if (line.empty()) continue;
    const std::string where = absl::StrCat("line ", number);
    const absl::string_view endpoint = line.substr(0, line.find(' '));
    RINGMEND_ASSIGN(const int slots, SlotsIn(line.substr(endpoint.size()), where));
    RINGMEND_TRY(list.Add(endpoint, slots, where));
  }
  if (list.peers().empty()) return Invalid("it names no host");
  return std::move(list.peers());
}

absl::StatusOr<TfCluster> ParseTfConfig(absl::string_view json) {
  RINGMEND_TRY(CheckSize(json));
  Json config;
  try {
    config = Json::parse(NormalizeWhitespace(json), nullptr, /*allow_exceptions=*/true,
                         /*ignore_comments=*/true);
  } catch (const Json::exception& error) {
    const absl::string_view what = error.what();
    return Invalid("not JSON:", absl::CHexEscape(what.substr(what.find(']') + 1, 200)));
  }
  PeerList list;
  TfCluster cluster;
  // "master" is the chief's older name.
  for (const char* job : {"chief", "master", "worker"}) {
    RINGMEND_TRY(AddJob(Field(config, "cluster"), job, list, cluster.tasks));
  }
  if (cluster.tasks.empty()) return Invalid("cluster.chief and cluster.worker name no task");
  RINGMEND_ASSIGN(cluster.rank, RankOfTask(config, cluster.tasks));
  cluster.peers = std::move(list.peers());
  return cluster;
}

}  // namespace ringmend
