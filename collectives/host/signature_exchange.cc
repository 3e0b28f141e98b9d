#include "collectives/host/signature_exchange.h"

#include <algorithm>
#include <cstring>
#include <string>

#include "absl/strings/str_cat.h"
#include "collectives/base/errors.h"

namespace ringmend {
namespace {

constexpr size_t kLongestAccount = 8192;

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
  const Signature signature = Sign(call, sequence, members_, index_);
  std::memcpy(records_.data(), &signature, sizeof signature);
  RINGMEND_TRY(Spread());
  return Agreed() ? absl::OkStatus() : Explain(call, sequence);
}

absl::Status SignatureExchange::Spread() {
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
  size_t received = 0;               // Of that record,
  size_t expected = sizeof(Header);  // whose size is known once its header has come.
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
  uint64_t form = 0;
  uint64_t balance = 0;
  for (size_t index = 0; index < members_.size(); ++index) {
    const Signature signature = HeaderOf(index).signature;
    if (form == 0) form = signature.form;
    if (signature.digest != digest || (signature.form != 0 && signature.form != form)) return false;
    balance += signature.balance;
  }
  return balance == 0;
}

// Two members that disagree. Payloads begin with a row of Dealings, `row` bytes long.
std::pair<size_t, size_t> SignatureExchange::Quarrel(const std::vector<Signature>& signatures,
                                                     size_t row) const {
  const size_t size = members_.size();
  for (size_t b = 1; b < size; ++b) {
    if (signatures[b].digest != signatures[0].digest) return {0, b};
  }
  for (size_t a = 0; row > 0 && a < size; ++a) {
    for (size_t b = a + 1; b < size; ++b) {
      const auto of_a = ReadAt<Dealings>(PayloadOf(a), b * sizeof(Dealings));
      const auto of_b = ReadAt<Dealings>(PayloadOf(b), a * sizeof(Dealings));
      const bool formed = signatures[a].form != 0 && signatures[b].form != 0;
      if (of_a.gives != of_b.takes || of_a.takes != of_b.gives ||
          (formed && signatures[a].form != signatures[b].form)) {
        return {a, b};
      }
    }
  }
  return {0, size - 1};
}

// All members have seen the same signatures, so all come here and swap their calls in words.
absl::Status SignatureExchange::Explain(const Call& call, uint64_t sequence) {
  std::vector<Signature> signatures;
  signatures.reserve(members_.size());
  for (size_t i = 0; i < members_.size(); ++i) signatures.push_back(HeaderOf(i).signature);
  const bool same_kind = std::ranges::all_of(
      signatures, [&](const Signature& other) { return other.digest == signatures[0].digest; });
  const size_t row = same_kind ? members_.size() * sizeof(Dealings) : 0;

  std::string account = absl::StrCat(Describe(call), " as call ", sequence);
  account.resize(std::min(account.size(), kLongestAccount));
  const MutableBytes payload = Prepare(row + account.size());
  for (size_t other = 0; other * sizeof(Dealings) < row; ++other) {
    const Dealings dealings = DealingsWith(call, members_, index_, other);
    std::memcpy(&payload[other * sizeof dealings], &dealings, sizeof dealings);
  }
  std::memcpy(&payload[row], account.data(), account.size());
  RINGMEND_TRY(Spread());

  const auto version = [&](size_t index) {
    const Bytes bytes = PayloadOf(index).subspan(std::min(row, PayloadOf(index).size()));
    return absl::StrCat(
        "rank ", members_[index], " made ",
        absl::string_view(reinterpret_cast<const char*>(bytes.data()), bytes.size()));
  };
  const auto [a, b] = Quarrel(signatures, row);
  return absl::FailedPreconditionError(
      absl::StrCat("ranks disagree about a call: ", version(a), ", but ", version(b)));
}

}  // namespace ringmend
