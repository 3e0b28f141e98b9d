#include "collectives/host/signature_exchange.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/str_cat.h"

namespace ringmend {
namespace {

constexpr size_t kMaxDescriptionBytes = 8192;

template <typename T>
T ReadAt(Bytes bytes, size_t offset) {
  T value{};
  if (offset + sizeof value <= bytes.size()) std::memcpy(&value, &bytes[offset], sizeof value);
  return value;
}

}  // namespace

SignatureExchange::SignatureExchange(Members members, size_t index, LinkCache& links,
                                     ProgressEngine& engine)
    : members_(std::move(members)),
      index_(index),
      links_(links),
      engine_(engine),
      starts_(members_.size() + 1) {}

MutableBytes SignatureExchange::Prepare(size_t payload_size) {
  starts_[1] = sizeof(Header) + payload_size;
  if (records_.size() < starts_[1]) records_.resize(starts_[1]);
  const Header header{.payload_size = payload_size};
  std::memcpy(records_.data(), &header, sizeof header);
  return {records_.data() + sizeof header, payload_size};
}

Bytes SignatureExchange::PayloadOf(size_t index) const {
  const size_t record = index >= index_ ? index - index_ : index + members_.size() - index_;
  return {records_.data() + starts_[record] + sizeof(Header),
          records_.data() + starts_[record + 1]};
}

SignatureExchange::Header SignatureExchange::HeaderOf(size_t index) const {
  Header header;
  std::memcpy(&header, PayloadOf(index).data() - sizeof header, sizeof header);
  return header;
}

absl::Status SignatureExchange::Run(const Call& call, uint64_t sequence) {
  const Signature signature = SignatureOf(call, sequence, members_, index_);
  std::memcpy(records_.data(), &signature, sizeof signature);
  RINGMEND_TRY(AllGatherRecords());
  return Agreed() ? absl::OkStatus() : DescribeMismatch(call, sequence);
}

absl::Status SignatureExchange::AllGatherRecords() {
  for (size_t distance = 1; distance < members_.size(); distance *= 2) {
    RINGMEND_TRY(Round(distance));
  }
  return absl::OkStatus();
}

absl::Status SignatureExchange::Round(size_t distance) {
  const size_t size = members_.size();
  Peer to;
  Peer from;
  RINGMEND_TRY(links_.Get((index_ + size - distance) % size, to));
  RINGMEND_TRY(links_.Get((index_ + distance) % size, from));

  const size_t count = std::min(distance, size - distance);
  size_t sent = 0;
  size_t record = distance;
  size_t received = 0;               // Bytes of that record so far.
  size_t expected = sizeof(Header);  // Grows once the record's header has arrived.
  bool oversized = false;
  RINGMEND_TRY(engine_.Run([&] {
    const bool all_sent = engine_.Write(to, {records_.data(), starts_[count]}, sent);
    while (record < distance + count) {
      const size_t start = starts_[record];
      if (records_.size() < start + expected) records_.resize(start + expected);
      if (!engine_.Read(from, {records_.data() + start, expected}, received)) return false;
      const uint64_t payload_size = ReadAt<Header>(records_, start).payload_size;
      oversized = payload_size > kMaxPayload;
      if (oversized) return true;
      expected = sizeof(Header) + payload_size;
      if (received < expected) continue;
      starts_[++record] = start + expected;
      received = 0;
      expected = sizeof(Header);
    }
    return all_sent;
  }));
  return oversized ? LinkFailure(from.rank, "it sent an oversized record") : absl::OkStatus();
}

bool SignatureExchange::Agreed() const {
  const uint64_t digest = HeaderOf(index_).signature.digest;
  uint64_t shape_hash = 0;
  uint64_t balance = 0;
  for (size_t index = 0; index < members_.size(); ++index) {
    const Signature signature = HeaderOf(index).signature;
    if (shape_hash == 0) shape_hash = signature.shape_hash;
    if (signature.digest != digest) return false;
    if (signature.shape_hash != 0 && signature.shape_hash != shape_hash) return false;
    balance += signature.balance;
  }
  return balance == 0;
}

// Returns the positions of two members whose calls differ. Each payload begins with `row` bytes of
// PairHashes, one for each member.
std::pair<size_t, size_t> SignatureExchange::FindMismatch(const std::vector<Signature>& signatures,
                                                          size_t row) const {
  const size_t size = members_.size();
  for (size_t b = 1; b < size; ++b) {
    if (signatures[b].digest != signatures[0].digest) return {0, b};
  }
  for (size_t a = 0; row > 0 && a < size; ++a) {
    for (size_t b = a + 1; b < size; ++b) {
      const auto of_a = ReadAt<PairHashes>(PayloadOf(a), b * sizeof(PairHashes));
      const auto of_b = ReadAt<PairHashes>(PayloadOf(b), a * sizeof(PairHashes));
      const bool both_have_shape = signatures[a].shape_hash != 0 && signatures[b].shape_hash != 0;
      if (of_a.sends != of_b.receives || of_a.receives != of_b.sends ||
          (both_have_shape && signatures[a].shape_hash != signatures[b].shape_hash)) {
        return {a, b};
      }
    }
  }
  return {0, size - 1};
}

// All members saw the same signatures, so all of them get here. They exchange descriptions of their
// calls to build the error message.
absl::Status SignatureExchange::DescribeMismatch(const Call& call, uint64_t sequence) {
  std::vector<Signature> signatures;
  signatures.reserve(members_.size());
  for (size_t i = 0; i < members_.size(); ++i) signatures.push_back(HeaderOf(i).signature);
  const bool same_kind = std::ranges::all_of(
      signatures, [&](const Signature& other) { return other.digest == signatures[0].digest; });
  const size_t row = same_kind ? members_.size() * sizeof(PairHashes) : 0;

  std::string description = absl::StrCat(Describe(call), " as call ", sequence);
  description.resize(std::min(description.size(), kMaxDescriptionBytes));
  const MutableBytes payload = Prepare(row + description.size());
  for (size_t other = 0; other * sizeof(PairHashes) < row; ++other) {
    const PairHashes hashes = PairHashesWith(call, members_, index_, other);
    std::memcpy(&payload[other * sizeof hashes], &hashes, sizeof hashes);
  }
  std::memcpy(&payload[row], description.data(), description.size());
  RINGMEND_TRY(AllGatherRecords());

  const auto call_of = [&](size_t index) {
    const Bytes bytes = PayloadOf(index).subspan(std::min(row, PayloadOf(index).size()));
    return absl::StrCat(
        "rank ", members_[index], " made ",
        absl::string_view(reinterpret_cast<const char*>(bytes.data()), bytes.size()));
  };
  const auto [a, b] = FindMismatch(signatures, row);
  return absl::FailedPreconditionError(
      absl::StrCat("ranks disagree about a call: ", call_of(a), ", but ", call_of(b)));
}

}  // namespace ringmend
