#include "collectives/call.h"

#include <algorithm>
#include <array>
#include <span>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "collectives/codec.h"
#include "collectives/types.h"

namespace ringmend {
namespace {

constexpr std::array<absl::string_view, kVerbCount> kVerbNames = {
    "all_reduce", "broadcast",  "reduce",         "send",   "recv",    "sync",
    "barrier",    "all_gather", "reduce_scatter", "gather", "scatter", "all_to_all"};
constexpr size_t kLongestList = 1024;

Extent PartOf(const TensorList::Storage& list, size_t first, size_t index, size_t size) {
  if (list.size() != 1) return {first + index, 0, BytesOf(list[index])};
  const size_t bytes = BytesOf(list[0]) / size;
  return {first, index * bytes, bytes};
}

std::string DescribeList(std::span<const Tensor> list) {
  std::string text;
  for (const Tensor& tensor : list) {
    if (text.size() > kLongestList) {
      absl::StrAppend(&text, ", ... ", list.size(), " in all");
      break;
    }
    absl::StrAppend(&text, text.empty() ? "" : ", ", Describe(tensor));
  }
  return list.size() == 1 ? text : absl::StrCat("{", text, "}");
}

}  // namespace

absl::string_view NameOf(Verb verb) { return kVerbNames[static_cast<size_t>(verb)]; }

void SetSeparateOutputs(Call& call, TensorList::Storage outputs) {
  const auto is_same = [](const Tensor& a, const Tensor& b) {
    return a.data == b.data && a.dtype == b.dtype && a.shape == b.shape && a.strides == b.strides;
  };
  if (std::ranges::equal(call.outputs, outputs, is_same)) return;
  call.inputs = std::exchange(call.outputs, std::move(outputs));
  call.has_separate_outputs = true;
}

void SetResidual(Call& call, Tensor residual) {
  call.outputs.push_back(std::move(residual));
  call.has_residual = true;
}

bool Reads(const Call& call, int rank, size_t number) {
  if (!IsInPlace(call.verb) || !call.inputs.empty()) return number >= call.outputs.size();
  if (number >= call.result_count()) return false;
  return call.verb == Verb::kBroadcast ? rank == call.root : call.verb != Verb::kRecv;
}

bool Writes(const Call& call, int rank, size_t number) {
  if (call.verb == Verb::kAllReduce || call.verb == Verb::kSync)
    return number < call.outputs.size();
  return call.verb == Verb::kReduce ? rank == call.root : !Reads(call, rank, number);
}

int IndexOf(const Members& members, int rank) {
  const auto found = std::lower_bound(members.begin(), members.end(), rank);
  return found != members.end() && *found == rank ? static_cast<int>(found - members.begin()) : -1;
}

size_t SourceOf(const Call& call, const Members& members, size_t index) {
  if (IsTransfer(call.verb)) return call.verb == Verb::kSend ? index : 1 - index;
  return static_cast<size_t>(IndexOf(members, call.root));
}

Extent Extent::Slice(size_t start, size_t most) const {
  start = std::min(start, size);
  return {tensor, offset + start, std::min(most, size - start)};
}

Extent OutputPart(const Call& call, size_t index, size_t size) {
  return PartOf(call.outputs, 0, index, size);
}

Extent InputPart(const Call& call, size_t index, size_t size) {
  return PartOf(call.inputs, call.outputs.size(), index, size);
}

Extent Whole(const Call& call, size_t number) { return {number, 0, BytesOf(call.tensor(number))}; }

size_t BytesOf(const Call& call) {
  size_t bytes = 0;
  for (size_t number = 0; number < call.tensor_count(); ++number) {
    bytes += BytesOf(call.tensor(number));
  }
  return bytes;
}

std::string Describe(const Call& call) {
  std::vector<std::string> words;
  if (call.result_count() > 0) {
    words.push_back((IsInPlace(call.verb) && call.inputs.empty() ? "" : "out=") +
                    DescribeList({call.outputs.data(), call.result_count()}));
  }
  if (!call.inputs.empty()) words.push_back("in=" + DescribeList(call.inputs));
  if (Reduces(call.verb)) words.push_back(absl::StrCat("op=", NameOf(call.op)));
  if (call.compression != Compression::kNone) {
    words.push_back(absl::StrCat("compress=", NameOf(call.compression)));
  }
  if (HasRoot(call.verb)) words.push_back(absl::StrCat("root=", call.root));
  if (IsTransfer(call.verb)) {
    words.push_back(absl::StrCat(call.verb == Verb::kSend ? "to=" : "from=",
                                 call.root == kAnySource ? "any" : absl::StrCat(call.root),
                                 ", tag=", call.tag));
  }
  return absl::StrCat(NameOf(call.verb), "(", absl::StrJoin(words, ", "), ")");
}

}  // namespace ringmend
