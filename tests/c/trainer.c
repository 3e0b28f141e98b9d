/* One of three ranks. It checks that bad arguments are refused, and then makes calls until a rank
 * has been lost and replaced. A failed check aborts it. */
#include <math.h>
#include <ringmend.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { kRanks = 3, kElements = 1000, kMostSteps = 10000000 };

static void Expect(int holds, int line, const char* detail) {
  if (holds) return;
  printf("the check in line %d failed: %s\n", line, detail);
  abort();
}

static void ExpectStatus(ringmendStatus_t status, ringmendResult_t code, const char* text,
                         int line) {
  const char* message = ringmendStatusMessage(status);
  Expect(ringmendStatusCode(status) == code && strstr(message, text) != NULL, line, message);
  ringmendStatusFree(status);
}

#define EXPECT(condition) Expect(condition, __LINE__, #condition)
#define OK(call) ExpectStatus(call, ringmendSuccess, "", __LINE__)
#define REFUSED(call, text) ExpectStatus(call, ringmendInvalidArgument, text, __LINE__)

static DLTensor Int64s(int64_t* data, int64_t* count) {
  const DLTensor tensor = {data, {kDLCPU, 0}, 1, {kDLInt, 64, 1}, count, NULL, 0};
  return tensor;
}

static void CheckNullHandles(void) {
  int number = 0;
  size_t count = 1;
  ringmendGroup_t group = NULL;
  ringmendWork_t work = NULL;
  ringmendMembers_t members = NULL;
  REFUSED(ringmendGroupInit(NULL, NULL), "group is a null pointer");
  REFUSED(ringmendSubgroup(NULL, &number, 1, &group, NULL), "parent is a null pointer");
  REFUSED(ringmendGroupClose(NULL), "null");
  REFUSED(ringmendGroupAbort(NULL, NULL), "null");
  REFUSED(ringmendGroupRank(NULL, &number), "null");
  REFUSED(ringmendGroupMembers(NULL, &members), "null");
  REFUSED(ringmendBarrier(NULL, NULL, &members), "null");
  REFUSED(ringmendBarrierAsync(NULL, NULL, &work), "null");
  REFUSED(ringmendWorkWait(NULL, NULL), "work is a null pointer");
  REFUSED(ringmendWorkDone(NULL, 0, &number), "null");
  REFUSED(ringmendWorkOnDone(NULL, NULL, NULL), "null");
  EXPECT(ringmendMembersRanks(NULL, &count) == NULL && count == 0);
  EXPECT(ringmendStatusRanks(NULL, NULL) == NULL);
  EXPECT(strcmp(ringmendGetErrorString(-1), "unknown result") == 0);
  ringmendGroupDestroy(NULL);
  ringmendWorkDestroy(NULL);
  ringmendMembersFree(NULL);
}

static void CheckBadConfigs(void) {
  const char* const unknown[] = {"colour", "red", NULL};
  const char* const unpaired[] = {"timeout", NULL};
  ringmendGroup_t group = NULL;
  ringmendConfig_t config = RINGMEND_CONFIG_INITIALIZER;
  config.settings = unknown;
  REFUSED(ringmendGroupInit(&group, &config), "colour");
  config.settings = unpaired;
  REFUSED(ringmendGroupInit(&group, &config), "timeout has no value");
  config.size = 0;
  REFUSED(ringmendGroupInit(&group, &config), "initializer");
  EXPECT(group == NULL);
}

static void CheckBadTensors(ringmendGroup_t group) {
  int64_t value = 1, one = 1;
  const DLTensor good = Int64s(&value, &one);
  DLTensor bad[8];
  const char* texts[] = {"null pointer",  "the shape is a null pointer",
                         "ndim",          "code 3",
                         "7 bits",        "4 lanes",
                         "device type 4", "device type 999"};
  DLManagedTensor* shared = NULL;
  ringmendWork_t work = NULL;
  for (int i = 0; i < 8; ++i) bad[i] = good;
  bad[0].data = NULL;
  bad[1].shape = NULL;
  bad[2].ndim = -1;
  bad[3].dtype.code = kDLOpaqueHandle;
  bad[4].dtype.bits = 7;
  bad[5].dtype.lanes = 4;
  bad[6].device.device_type = kDLOpenCL;
  bad[7].device.device_type = (DLDeviceType)999;
  for (int i = 0; i < 8; ++i)
    REFUSED(ringmendAllReduce(&bad[i], 1, ringmendSum, group, NULL, NULL), texts[i]);
  REFUSED(ringmendAllReduce(NULL, 1, ringmendSum, group, NULL, NULL), "tensor is a null pointer");
  REFUSED(ringmendAllReduce(&good, (size_t)-1, ringmendSum, group, NULL, NULL), "limit");
  REFUSED(ringmendAllReduce(&good, 1, 99, group, NULL, NULL), "99");
  REFUSED(ringmendAllGather(NULL, &good, 1, group, NULL, NULL), "input is a null pointer");
  REFUSED(ringmendSendAsync(&bad[4], 1, 0, 0, group, NULL, &work), "7 bits");
  REFUSED(ringmendAllReduceAsync(&good, 1, ringmendSum, group, NULL, NULL),
          "work is a null pointer");
  REFUSED(ringmendEmpty(&one, 1, bad[4].dtype, group, &shared), "7 bits");
  REFUSED(ringmendGroupSize(group, NULL), "null");
  EXPECT(work == NULL && shared == NULL);
}

/* Options as an earlier and as a later release would declare them. */
static void CheckVersions(ringmendGroup_t group) {
  struct {
    ringmendCallOptions_t known;
    int64_t added;
  } later = {RINGMEND_CALL_OPTIONS_INITIALIZER, 1};
  size_t* earlier = malloc(sizeof *earlier);
  EXPECT(earlier != NULL);
  *earlier = sizeof *earlier;
  OK(ringmendBarrier(group, (const ringmendCallOptions_t*)earlier, NULL));
  free(earlier);
  later.known.size = sizeof later;
  REFUSED(ringmendBarrier(group, &later.known, NULL), "does not have");
  later.added = 0;
  OK(ringmendBarrier(group, &later.known, NULL));
  later.known.timeout = NAN;
  REFUSED(ringmendBarrier(group, &later.known, NULL), "not a number");
}

static void RunSubgroupUntilALoss(ringmendGroup_t group) {
  const int ranks[] = {0, 1, 2};
  ringmendSubgroupOptions_t options = RINGMEND_SUBGROUP_OPTIONS_INITIALIZER;
  ringmendGroup_t subgroup = NULL;
  ringmendStatus_t status = NULL;
  size_t count = 0;
  int continues = 1;
  options.on_failure = 7;
  REFUSED(ringmendSubgroup(group, ranks, kRanks, &subgroup, &options), "on_failure");
  options.on_failure = ringmendOnFailureAbort;
  OK(ringmendSubgroup(group, ranks, kRanks, &subgroup, &options));
  OK(ringmendGroupContinues(subgroup, &continues));
  EXPECT(!continues);
  puts("under way");
  for (int i = 0; i < kMostSteps && status == NULL; ++i)
    status = ringmendBarrier(subgroup, NULL, NULL);
  const int* lost = ringmendStatusRanks(status, &count);
  EXPECT(count == 1);
  printf("the subgroup lost rank %d\n", lost[0]);
  ExpectStatus(status, ringmendPeerLost, "lost rank", __LINE__);
  ringmendGroupDestroy(subgroup);
}

/* Sums rank + 1 over the members, checks the result, and returns how many took part. */
static size_t Step(ringmendGroup_t group, int rank, const DLTensor* tensor, int64_t* total) {
  int64_t* values = tensor->data;
  int64_t sum = 0;
  ringmendWork_t work = NULL;
  ringmendMembers_t members = NULL;
  size_t count = 0;
  for (int i = 0; i < kElements; ++i) values[i] = rank + 1;
  OK(ringmendAllReduceAsync(tensor, 1, ringmendSum, group, NULL, &work));
  OK(ringmendWorkWait(work, &members));
  ringmendWorkDestroy(work);
  const int* ranks = ringmendMembersRanks(members, &count);
  for (size_t i = 0; i < count; ++i) sum += ranks[i] + 1;
  for (int i = 0; i < kElements; ++i) EXPECT(values[i] == sum);
  if (*total == 0) printf("members: %d %d\n", ranks[0], ranks[1]);
  *total += sum;
  ringmendMembersFree(members);
  return count;
}

int main(int argc, char** argv) {
  const int is_first = argc > 1 && strcmp(argv[1], "first") == 0;
  int64_t one = 1, elements = kElements, total = 0, least = 0;
  const DLTensor state = Int64s(&total, &one), smallest = Int64s(&least, &one);
  ringmendGroup_t group = NULL;
  DLManagedTensor* gradient = NULL;
  int rank = -1;
  setvbuf(stdout, NULL, _IONBF, 0);
  CheckNullHandles();
  if (!is_first) CheckBadConfigs();
  OK(ringmendGroupInit(&group, NULL));
  OK(ringmendGroupRank(group, &rank));
  OK(ringmendEmpty(&elements, 1, state.dtype, group, &gradient));
  if (is_first) {
    CheckBadTensors(group);
    CheckVersions(group);
    RunSubgroupUntilALoss(group);
  }
  for (int step = 0; step < kMostSteps; ++step) {
    OK(ringmendSync(&state, 1, group, NULL, NULL));
    if (Step(group, rank, &gradient->dl_tensor, &total) == kRanks) break;
  }
  least = total;
  OK(ringmendAllReduce(&smallest, 1, ringmendMin, group, NULL, NULL));
  EXPECT(least == total && total > 1 + 2 + 3);
  ringmendGroupDestroy(group);
  gradient->deleter(gradient);
  puts("finished with the same state");
  return 0;
}
