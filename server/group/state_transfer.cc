#include "server/group/state_transfer.h"

#include <algorithm>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace ringmend {
namespace {

constexpr size_t kPieceBytes = size_t{256} << 10;
constexpr size_t kLongestManifest = size_t{16} << 20;
constexpr size_t kLongestEntryShown = 200;
constexpr std::array<std::byte, 1> kAck{};

struct Header {
  Epoch epoch{};
  uint64_t manifest_size = 0;
};

// One line for each tensor.
std::string ManifestOf(const Call& call) {
  std::string manifest;
  for (const Tensor& tensor : call.outputs) absl::StrAppend(&manifest, Describe(tensor), "\n");
  return manifest;
}

absl::Status DescribeMismatch(const std::string& own, const std::string& donors, int donor) {
  const std::vector<std::string> ours = absl::StrSplit(own, '\n');
  const std::vector<std::string> theirs = absl::StrSplit(donors, '\n');
  const auto number = static_cast<size_t>(std::ranges::mismatch(ours, theirs).in1 - ours.begin());
  const auto entry = [number](const std::vector<std::string>& list) {
    const bool absent = number >= list.size() || list[number].empty();
    return absent ? "absent" : absl::CHexEscape(list[number].substr(0, kLongestEntryShown));
  };
  return absl::FailedPreconditionError(
      absl::StrCat("ranks disagree about a call: tensor ", number, " of the sync is ", entry(ours),
                   " on this replacement, but ", entry(theirs), " on rank ", donor));
}

}  // namespace

absl::Status StateHandoff::Send(Epoch epoch, const Call& call, Bytes state) {
  const std::string manifest = ManifestOf(call);
  const Header header{epoch, manifest.size()};
  std::array<std::byte, 1> ack;
  RINGMEND_TRY(Write(std::as_bytes(std::span(&header, 1))));
  RINGMEND_TRY(Write(std::as_bytes(std::span(manifest))));
  RINGMEND_TRY(Read(ack));
  RINGMEND_TRY(Write(state));
  return Read(ack);
}

absl::Status StateHandoff::ReceiveManifest(const Call& call, Epoch& epoch) {
  Header header;
  RINGMEND_TRY(Read(std::as_writable_bytes(std::span(&header, 1))));
  if (header.manifest_size > kLongestManifest) return LinkFailure(peer_.rank, "an oversized offer");
  std::string manifest(header.manifest_size, '\0');
  RINGMEND_TRY(Read(std::as_writable_bytes(std::span(manifest))));
  epoch = header.epoch;
  const std::string own = ManifestOf(call);
  return own == manifest ? absl::OkStatus() : DescribeMismatch(own, manifest, peer_.rank);
}

absl::Status StateHandoff::ReceiveState(MutableBytes state) {
  RINGMEND_TRY(Write(kAck));
  return Read(state);
}

absl::Status StateHandoff::Confirm() { return Write(kAck); }

absl::Status StateHandoff::Write(Bytes bytes) {
  for (size_t done = 0; done < bytes.size(); waiter_.Restart()) {
    const Bytes part = bytes.first(std::min(bytes.size(), done + kPieceBytes));
    RINGMEND_TRY(engine_.Run([&] { return engine_.Write(peer_, part, done); }));
  }
  return absl::OkStatus();
}

absl::Status StateHandoff::Read(MutableBytes bytes) {
  for (size_t done = 0; done < bytes.size(); waiter_.Restart()) {
    const MutableBytes part = bytes.first(std::min(bytes.size(), done + kPieceBytes));
    RINGMEND_TRY(engine_.Run([&] { return engine_.Read(peer_, part, done); }));
  }
  return absl::OkStatus();
}

}  // namespace ringmend
