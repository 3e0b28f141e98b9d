#include "collectives/host/compressed_all_reduce.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "collectives/codec.h"
#include "collectives/kernels.h"

namespace ringmend {
namespace {

// The elements of all members' slices of one round. Their floats fit in the L2 cache.
constexpr size_t kElementsPerRound = size_t{128} << 10;
constexpr size_t kSmallestSlice = size_t{8} << 10;

void ToFloats(DType dtype, const std::byte* in, size_t count, float* out) {
  if (dtype == DType::kFloat32) {
    std::memcpy(out, in, count * sizeof(float));
  } else if (dtype == DType::kFloat64) {
    for (size_t i = 0; i < count; ++i) {
      double value = 0;
      std::memcpy(&value, in + i * sizeof value, sizeof value);
      out[i] = static_cast<float>(value);
    }
  } else {
    Widen(dtype, in, out, count);
  }
}

void FromFloats(DType dtype, const float* in, size_t count, std::byte* out) {
  if (dtype == DType::kFloat32) {
    std::memcpy(out, in, count * sizeof(float));
  } else if (dtype == DType::kFloat64) {
    for (size_t i = 0; i < count; ++i) {
      const double value = in[i];
      std::memcpy(out + i * sizeof value, &value, sizeof value);
    }
  } else {
    Narrow(dtype, in, out, count);
  }
}

bool HoldsFloats(DType dtype, const std::byte* data) {
  return dtype == DType::kFloat32 && reinterpret_cast<uintptr_t>(data) % alignof(float) == 0;
}

}  // namespace

absl::Status CompressedAllReduce::Run(const Plan& plan, Compression format, Residual residual,
                                      std::span<const PeerExchange> peers) {
  const size_t size = plan.parts.size();
  plan_ = &plan;
  format_ = format;
  residual_ = residual;
  slice_count_ =
      std::max(kElementsPerRound / size, kSmallestSlice) / kCodecAlignment * kCodecAlignment;
  values_.resize(slice_count_);
  decoded_.resize(slice_count_);
  streams_.resize(peers.size());
  for (size_t i = 0; i < peers.size(); ++i) {
    streams_[i].peer = peers[i].peer;
    streams_[i].position = (plan.index + 1 + i) % size;
    streams_[i].written = streams_[i].written_bytes = 0;
  }

  const size_t longest = std::ranges::max(plan.parts, {}, &Part::count).count;
  const size_t rounds = (longest + slice_count_ - 1) / slice_count_ + 2 * kLag;
  for (size_t round = 0; round < rounds; ++round) {
    RINGMEND_TRY(Receive(round));
    Compute(round);
  }
  return engine_.Run([&] {
    bool done = true;
    for (Stream& stream : streams_) done &= Write(stream, rounds);
    return done;
  });
}

CompressedAllReduce::Slice CompressedAllReduce::SliceOf(size_t position, size_t round,
                                                        size_t lag) const {
  const Part& part = plan_->parts[position];
  if (round < lag || (round - lag) * slice_count_ >= part.count) return {};
  const size_t start = (round - lag) * slice_count_;
  const size_t before = (part.in - plan_->parts[0].in) / SizeOf(plan_->dtype);
  return {before + start, std::min(slice_count_, part.count - start)};
}

size_t CompressedAllReduce::EncodedSizeOf(Slice slice) const {
  return EncodedSize(format_, slice.count);
}

// Reads the messages that `round` needs, and waits for the buffers of those that it will write.
absl::Status CompressedAllReduce::Receive(size_t round) {
  for (Stream& stream : streams_) {
    stream.incoming.resize(EncodedSizeOf(SliceOf(plan_->index, round, kLag)) +
                           EncodedSizeOf(SliceOf(stream.position, round, 2 * kLag)));
    stream.received = 0;
  }
  return engine_.Run([&] {
    bool done = true;
    for (Stream& stream : streams_) {
      Write(stream, round);
      done &= engine_.Read(stream.peer, stream.incoming, stream.received);
      done &= stream.written + kLag >= round;
    }
    return done;
  });
}

// Whether all messages before `end` have been written.
bool CompressedAllReduce::Write(Stream& stream, size_t end) {
  for (; stream.written < end; ++stream.written) {
    const Bytes message = stream.outgoing[stream.written % stream.outgoing.size()];
    if (!engine_.Write(stream.peer, message, stream.written_bytes)) return false;
    stream.written_bytes = 0;
  }
  return true;
}

void CompressedAllReduce::Compute(size_t round) {
  const Slice own = SliceOf(plan_->index, round, kLag);
  result_.resize(EncodedSizeOf(own));
  if (own.count > 0) ReduceOwnSlice(own);
  for (Stream& stream : streams_) {
    const Slice input = SliceOf(stream.position, round, 0);
    std::vector<std::byte>& message = stream.outgoing[round % stream.outgoing.size()];
    message.resize(EncodedSizeOf(input) + result_.size());
    if (input.count > 0) EncodeSlice(input, Load(input), 1, message.data());
    CopyBytes(result_, message.data() + EncodedSizeOf(input));
    DecodeResult(SliceOf(stream.position, round, 2 * kLag),
                 stream.incoming.data() + result_.size());
  }
}

void CompressedAllReduce::ReduceOwnSlice(Slice slice) {
  const float* partial = Load(slice);
  for (const Stream& stream : streams_) {
    Decode(format_, stream.incoming.data(), slice.count, decoded_.data());
    const Reduction reduction{
        .op = plan_->op, .last = &stream == &streams_.back(), .divisor = plan_->divisor};
    Combine(reduction, partial, decoded_.data(), values_.data(), slice.count);
    partial = values_.data();
  }
  const int weight = plan_->op == ReduceOp::kAvg ? plan_->divisor : 1;
  EncodeSlice(slice, values_.data(), static_cast<float>(weight), result_.data());
  DecodeResult(slice, result_.data());
}

// This member's input, where it is or else in `values_`.
const float* CompressedAllReduce::Load(Slice slice) {
  const std::byte* in = plan_->parts[0].in + slice.first * SizeOf(plan_->dtype);
  if (HoldsFloats(plan_->dtype, in)) return reinterpret_cast<const float*>(in);
  ToFloats(plan_->dtype, in, slice.count, values_.data());
  return values_.data();
}

// `weight` is how much of the sum a unit of `values` stands for.
void CompressedAllReduce::EncodeSlice(Slice slice, const float* values, float weight,
                                      std::byte* out) {
  Encode(format_, values, slice.count, out);
  if (residual_.data == nullptr) return;
  Decode(format_, out, slice.count, decoded_.data());
  for (size_t i = 0; i < slice.count; ++i) {
    const float lost = (values[i] - decoded_[i]) * weight;
    decoded_[i] = std::isfinite(lost) ? lost : 0;
  }
  FromFloats(residual_.dtype, decoded_.data(), slice.count,
             residual_.data + slice.first * SizeOf(residual_.dtype));
}

void CompressedAllReduce::DecodeResult(Slice slice, const std::byte* encoded) {
  if (slice.count == 0) return;
  const size_t element = SizeOf(plan_->dtype);
  std::byte* out = plan_->parts[0].out + slice.first * element;
  plan_->BeforeWrite(out, slice.count * element);
  if (HoldsFloats(plan_->dtype, out)) {
    return Decode(format_, encoded, slice.count, reinterpret_cast<float*>(out));
  }
  Decode(format_, encoded, slice.count, decoded_.data());
  FromFloats(plan_->dtype, decoded_.data(), slice.count, out);
}

}  // namespace ringmend
