// Holds each folder of the product to what it may include.
#include <algorithm>
#include <filesystem>
#include <fstream>
#include <string>
#include <string_view>
#include <vector>

#include "gtest/gtest.h"

namespace ringmend {
namespace {

namespace fs = std::filesystem;

// A name that ends in a slash stands for the files directly in that folder, and no deeper.
using Names = std::vector<std::string_view>;

constexpr std::string_view kGrpc = "gRPC";  // With protobuf and the generated headers.
constexpr std::string_view kCollectivesApi = "collectives/include/ringmend/";
constexpr std::string_view kClientApi = "client/include/ringmend/";

struct Layer {
  std::string_view folder;  // With its subfolders, but for those that are layers of their own.
  Names may_include;        // Besides itself, Abseil and libraries that are not named here.
};

// A subfolder comes before its parent.
const std::vector<Layer> kLayers = {
    {"collectives/include/", {}},
    {"collectives/shm/", {kCollectivesApi, "collectives/"}},
    {"collectives/tcp/", {kCollectivesApi, "collectives/"}},
    {"collectives/nccl/", {kCollectivesApi, "collectives/"}},
    {"collectives/grpc/", {kCollectivesApi, "collectives/", "proto/", kGrpc}},
    {"collectives/", {kCollectivesApi}},
    {"health/", {}},
    {"proto/", {kGrpc}},
    {"server/",
     {kCollectivesApi, "collectives/", "collectives/shm/", "collectives/tcp/", "collectives/nccl/",
      "collectives/grpc/", "health/", "proto/", kGrpc}},
    {"client/include/", {kCollectivesApi}},
    {"client/embedded/", {kCollectivesApi, kClientApi, "collectives/", "client/", "server/"}},
    {"client/python/", {kCollectivesApi, kClientApi, "collectives/", "client/"}},
    {"client/",
     {kCollectivesApi, kClientApi, "collectives/", "collectives/shm/", "collectives/nccl/",
      "client/embedded/", "proto/", kGrpc}},
    {"cli/",
     {kCollectivesApi, kClientApi, "collectives/", "collectives/nccl/", "client/", "server/",
      "proto/", kGrpc}},
    {"examples/", {kCollectivesApi, kClientApi}},
};

const Layer* LayerOf(std::string_view path) {
  const auto found = std::find_if(kLayers.begin(), kLayers.end(), [&](const Layer& layer) {
    return path.starts_with(layer.folder);
  });
  return found == kLayers.end() ? nullptr : &*found;
}

// The path in the checkout that `file` means by `header`, kGrpc, or nothing for another library.
std::string Resolve(const fs::path& file, const std::string& header) {
  if (header.starts_with("grpc") || header.starts_with("google/protobuf/") ||
      header.ends_with(".pb.h")) {
    return std::string(kGrpc);
  }
  for (const fs::path& base : {file.parent_path(), fs::path(), fs::path("collectives/include"),
                               fs::path("client/include")}) {
    if (fs::is_regular_file(RINGMEND_SOURCE_DIR / base / header)) {
      return (base / header).lexically_normal();
    }
  }
  return "";
}

bool MayInclude(const std::string& file, const std::string& target) {
  const Layer* layer = LayerOf(file);
  if (target.empty() || LayerOf(target) == layer) return true;
  const std::string folder = target.substr(0, target.rfind('/') + 1);
  return std::any_of(layer->may_include.begin(), layer->may_include.end(),
                     [&](std::string_view name) { return name == target || name == folder; });
}

std::vector<std::string> IncludesOf(const fs::path& file) {
  std::vector<std::string> headers;
  std::ifstream text(RINGMEND_SOURCE_DIR / file);
  for (std::string line; std::getline(text, line);) {
    if (!line.starts_with("#include")) continue;
    const size_t start = line.find_first_of("\"<") + 1;
    headers.push_back(line.substr(start, line.find_first_of("\">", start) - start));
  }
  return headers;
}

// Every C++ file of every layer, relative to the checkout.
std::vector<fs::path> Sources() {
  std::vector<fs::path> files;
  for (const auto& top : fs::directory_iterator(RINGMEND_SOURCE_DIR)) {
    if (!top.is_directory() || LayerOf(top.path().filename().string() + "/") == nullptr) continue;
    for (const auto& entry : fs::recursive_directory_iterator(top)) {
      if (entry.path().extension() == ".h" || entry.path().extension() == ".cc") {
        files.push_back(entry.path().lexically_relative(RINGMEND_SOURCE_DIR));
      }
    }
  }
  return files;
}

TEST(LayeringTest, EveryIncludePointsTheRightWay) {
  const std::vector<fs::path> files = Sources();
  ASSERT_GT(files.size(), 10);
  for (const fs::path& file : files) {
    for (const std::string& header : IncludesOf(file)) {
      EXPECT_TRUE(MayInclude(file, Resolve(file, header)))
          << file.string() << " may not include " << header;
    }
  }
}

TEST(LayeringTest, CatchesWrongIncludes) {
  const auto allowed = [](const std::string& file, const std::string& header) {
    return MayInclude(file, Resolve(file, header));
  };
  EXPECT_TRUE(allowed("collectives/shm/x.cc", "ringmend/tensor.h"));
  EXPECT_FALSE(allowed("collectives/x.cc", "ringmend/ringmend.h"));
  EXPECT_FALSE(allowed("collectives/x.cc", "../server/settings.h"));
  EXPECT_FALSE(allowed("health/x.cc", "grpcpp/grpcpp.h"));
  EXPECT_FALSE(allowed("client/x.cc", "server/settings.h"));
  EXPECT_FALSE(allowed("client/include/ringmend/x.h", "proto/client.pb.h"));
  EXPECT_FALSE(allowed("client/include/ringmend/x.h", "collectives/types.h"));
  EXPECT_FALSE(MayInclude("collectives/tcp/x.cc", "collectives/shm/x.h"));
}

}  // namespace
}  // namespace ringmend
