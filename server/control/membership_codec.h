// The membership protocol's messages as bytes.
#pragma once

#include <cstddef>
#include <optional>
#include <string>

#include "health/membership/view.h"

namespace ringmend {

std::string EncodeLetter(const Message& message);

// Nothing if the bytes are malformed. In the result, every member has a rank below `ranks` and a
// card that decodes, and every view lists its members in rank order.
std::optional<Message> DecodeLetter(const std::string& bytes, size_t ranks);

}  // namespace ringmend
