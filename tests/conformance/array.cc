#include "tests/conformance/array.h"

#include <algorithm>
#include <cstring>

#include "absl/strings/escaping.h"
#include "collectives/types.h"

namespace ringmend::test {
namespace {

constexpr char kGuard = 0x5a;
constexpr int64_t kGuardBytes = 48;  // So that no array starts on a cache line.

bool AllGuards(const char* bytes, int64_t count) {
  return std::count(bytes, bytes + count, kGuard) == count;
}

}  // namespace

Array::Array(Group& group, DType dtype, int64_t count, Layout layout)
    : dtype_(dtype), size_(static_cast<int64_t>(SizeOf(dtype))), count_(count) {
  if (layout == Layout::kVaried) layout = static_cast<Layout>((group.rank() + 2) % 3);
  if (layout == Layout::kStrided) stride_ = 2;
  const int64_t bytes = count * stride_ * size_ + 2 * kGuardBytes;
  if (layout == Layout::kShared) {
    const auto buffer = std::make_shared<Buffer>(group.Empty({bytes}, DType::kUInt8).value());
    owner_ = std::shared_ptr<void>(buffer, buffer->data());
  } else {
    owner_ = std::make_shared_for_overwrite<char[]>(bytes);
  }
  std::memset(owner_.get(), kGuard, bytes);
  data_ = begin_ = static_cast<char*>(owner_.get()) + kGuardBytes;
  end_ = At(count);
}

Array Array::Slice(int64_t first, int64_t count) const {
  Array slice = *this;
  slice.data_ = At(first);
  slice.count_ = count;
  return slice;
}

Tensor Array::tensor() const {
  Tensor tensor(data_, dtype_, {count_});
  if (stride_ != 1) tensor.strides = {stride_};
  return tensor;
}

Tensor Array::read_only() const {
  Tensor view = tensor();
  view.read_only = true;
  return view;
}

const Array& Array::Fill(const Pattern& pattern) const {
  const int64_t run = stride_ == 1 ? kPeriod : 1;
  for (int64_t i = 0; i < count_; i += run) {
    std::memcpy(At(i), &pattern[i % kPeriod * size_], std::min(run, count_ - i) * size_);
  }
  return *this;
}

testing::AssertionResult Array::Holds(const Pattern& pattern) const {
  const int64_t run = stride_ == 1 ? kPeriod : 1;
  for (int64_t first = 0; first < count_; first += run) {
    const int64_t count = std::min(run, count_ - first);
    if (std::memcmp(At(first), &pattern[first % kPeriod * size_], count * size_) == 0) continue;
    for (int64_t i = first; i < first + count; ++i) {
      const char* wanted = &pattern[i % kPeriod * size_];
      if (SameElement(dtype_, At(i), wanted)) continue;
      return testing::AssertionFailure()
             << "element " << i << " of " << Describe(tensor()) << " has the bytes "
             << absl::BytesToHexString({At(i), SizeOf(dtype_)}) << ", not "
             << absl::BytesToHexString({wanted, SizeOf(dtype_)});
    }
  }
  if (Guarded()) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "memory beside " << Describe(tensor()) << " was written";
}

bool Array::Guarded() const {
  for (int64_t i = 0; stride_ != 1 && i < count_; ++i) {
    if (!AllGuards(At(i) + size_, size_)) return false;
  }
  return AllGuards(begin_ - kGuardBytes, kGuardBytes) && AllGuards(end_, kGuardBytes);
}

Parts Parts::Joined(Group& group, DType dtype, int64_t count, Layout layout) {
  const Array whole(group, dtype, count * group.size(), layout);
  Parts parts;
  parts.tensors_ = {whole.tensor()};
  for (int i = 0; i < group.size(); ++i) parts.arrays_.push_back(whole.Slice(i * count, count));
  return parts;
}

Parts Parts::Separate(Group& group, DType dtype, const std::vector<int64_t>& counts,
                      Layout layout) {
  Parts parts;
  for (const int64_t count : counts) {
    parts.tensors_.push_back(parts.arrays_.emplace_back(group, dtype, count, layout).tensor());
  }
  return parts;
}

}  // namespace ringmend::test
