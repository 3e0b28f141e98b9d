"""The setting `streams`: whole jobs whose links have several connections."""

import time

import numpy as np
import psutil
import pytest
from jobs import PATIENCE, die, run_ranks, with_a_replacement

import ringmend

STREAMS = 5
COUNT = 300_001


def connections():
    return sum(bool(each.raddr) for each in psutil.Process().net_connections("tcp"))


@pytest.mark.parametrize("transport", ["tcp", "grpc"])
def test_calls_and_transfers_use_all_streams(transport):
    def main(group):
        x = np.arange(COUNT) * (group.rank + 1)
        group.all_reduce(x)
        np.testing.assert_array_equal(x, np.arange(COUNT) * 6)
        assert connections() >= 2 * STREAMS
        group.barrier()
        # The sender exits at once, while its bytes may still be on their way.
        if group.rank == 2:
            group.send(-x, 0)
        if group.rank == 0:
            group.recv(x, 2)
            np.testing.assert_array_equal(x, np.arange(COUNT) * -6)

    run_ranks(main, transport=transport, streams=str(STREAMS))


@pytest.mark.parametrize("transport", ["tcp", "grpc"])
def test_a_job_loses_and_replaces_a_rank(transport):
    def main(is_replacement):
        with ringmend.init(transport=transport, streams=STREAMS) as group:
            state = np.zeros(COUNT) if is_replacement else np.arange(COUNT, dtype=float)
            deadline, step = time.monotonic() + PATIENCE, 0
            while step < 3 or group.size < 3:
                step = group.sync({"state": state, "step": step})["step"] + 1
                if (step, group.rank, is_replacement) == (2, 0, False):
                    die()
                x = state.copy()
                size = len(group.all_reduce(x).members)
                np.testing.assert_array_equal(x, np.arange(COUNT) * size)
                assert time.monotonic() < deadline
            return step

    assert len(set(with_a_replacement(main))) == 1
