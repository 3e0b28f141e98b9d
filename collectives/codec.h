// Encodes floats in a Compression format, and decodes them. Every instruction set gives the same
// bits.
//
// An integer format cuts the floats into blocks. A block is a float32 scale and then a code for
// each element, which stands for a multiple of the scale. If the block has a NaN or an infinity,
// the scale is negated, and three of the codes stand for those. The last block is padded with
// zeros.
#pragma once

#include <cstddef>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "ringmend/compression.h"

namespace ringmend {

inline constexpr int kCompressionCount = static_cast<int>(Compression::kInt4) + 1;
// Floats that are cut at multiples of this count are encoded as they would be whole.
inline constexpr size_t kCodecAlignment = 128;

// "none", "bfloat16", "int8" or "int4". Parsing takes the last three.
absl::string_view NameOf(Compression format);
absl::StatusOr<Compression> ParseCompression(absl::string_view name);

// The most by which an all-reduce in `format` can miss an element of the sum, as a fraction of the
// sum over the members of the largest magnitude in the element's block. All inputs must be finite.
double ErrorBoundOf(Compression format);

// `format` is not kNone in these. The encoded bytes need no alignment, and any bytes decode.
size_t EncodedSize(Compression format, size_t count);
void Encode(Compression format, const float* in, size_t count, std::byte* out);
void Decode(Compression format, const std::byte* in, size_t count, float* out);

}  // namespace ringmend
