"""One rank of a job in which rank 2 is killed, and sync fills its replacement's CUDA arrays.

The argument is an empty folder, by which the replacement knows that it is one.
"""

import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
from dlpack_job import Driver

import ringmend

# The second takes more than one page of the staging area, and ends within one.
COUNTS = {"bias": 3, "weights": (5 << 20) + 7}


def check_sum(group, driver):
    x = driver.write_late(np.full(3, group.rank + 1, np.float32), None)
    members = group.all_reduce(x).members
    assert driver.read(x, None).tolist() == [sum(members) + len(members)] * 3


def main():
    killed = Path(sys.argv[1]) / "killed"
    is_replacement = killed.exists() and os.environ["RINGMEND_RANK"] == "2"
    driver = Driver(0)
    expected = {name: np.arange(count, dtype=np.float32) for name, count in COUNTS.items()}
    initial = {name: values * (not is_replacement) for name, values in expected.items()}
    with ringmend.init() as group:
        # These writes are still pending on the stream, and sync must come after them.
        state = {name: driver.write_late(values, None) for name, values in initial.items()}
        state["host"] = np.full(2, 0 if is_replacement else 7)
        if not is_replacement:
            check_sum(group, driver)
            if group.rank == 2:
                killed.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            check_sum(group, driver)
        deadline = time.monotonic() + 120
        group.sync(state)
        while len(group.members) < 3:
            assert time.monotonic() < deadline
            time.sleep(0.05)
            group.sync(state)
        for name, values in expected.items():
            assert np.array_equal(driver.read(state[name], None), values), name
        assert state["host"].tolist() == [7, 7]
        check_sum(group, driver)
    print("passed")


if __name__ == "__main__":
    main()
