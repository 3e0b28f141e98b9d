#include <ringmend/ringmend.h>

#include <iostream>
#include <vector>

int main() {
  absl::StatusOr<ringmend::Group> group = ringmend::Init();
  if (!group.ok()) {
    std::cerr << group.status() << '\n';
    return 1;
  }
  std::vector<int> values(3, group->rank() + 10);
  const absl::Status status = group->AllReduce(values).status();
  std::cout << status << ", sum " << values.back() << '\n';
  return status.ok() ? 0 : 1;
}
