#include "server/config/file.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <memory>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "server/config/settings.h"

namespace ringmend {

absl::StatusOr<std::string> ReadFileStart(absl::string_view path, size_t most) {
  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(std::string(path).c_str(), "re"),
                                                   std::fclose);
  std::string text;
  std::array<char, 4096> chunk{};
  for (size_t size = 1; file && size > 0 && text.size() < most;) {
    size = std::fread(chunk.data(), 1, std::min(chunk.size(), most - text.size()), file.get());
    text.append(chunk.data(), size);
  }
  if (!file || std::ferror(file.get()) != 0) {
    return absl::ErrnoToStatus(errno, absl::StrCat("cannot read ", Quoted(path)));
  }
  return std::string(absl::StripPrefix(text, "\xEF\xBB\xBF"));
}

}  // namespace ringmend
