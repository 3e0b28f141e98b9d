#include "dataset.h"

#include <zlib.h>

#include <algorithm>
#include <cerrno>
#include <memory>

namespace {

// The records that follow the header of a compressed IDX file.
template <typename Record>
absl::Status ReadRecords(const std::string& path, int header_bytes, std::vector<Record>& records) {
  const std::unique_ptr<gzFile_s, int (*)(gzFile)> file(gzopen(path.c_str(), "rb"), gzclose);
  if (file == nullptr) return absl::ErrnoToStatus(errno, "cannot open " + path);
  gzseek(file.get(), header_bytes, SEEK_SET);
  for (Record record; gzfread(&record, sizeof record, 1, file.get()) == 1;) {
    records.push_back(record);
  }
  int error = Z_OK;
  const char* message = gzerror(file.get(), &error);
  return error == Z_OK ? absl::OkStatus() : absl::DataLossError(message);
}

}  // namespace

absl::StatusOr<Dataset> LoadDataset(const std::string& prefix) {
  Dataset data;
  absl::Status status = ReadRecords(prefix + "-images-idx3-ubyte.gz", 16, data.images);
  status.Update(ReadRecords(prefix + "-labels-idx1-ubyte.gz", 8, data.labels));
  if (!status.ok()) return status;
  if (data.images.empty() || data.images.size() != data.labels.size() ||
      std::ranges::max(data.labels) >= kClasses) {
    return absl::DataLossError(prefix + "-* do not hold one label from 0 to 9 for each image");
  }
  return data;
}
