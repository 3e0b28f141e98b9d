"""Seeded random state comes back exactly, from snapshots and checkpoints, at any world size."""

import functools
import random

import pytest
import torch.distributed as dist
from checkpoint_jobs import run_job
from jobs import die
from random_state import RandomState

import ringmend
from ringmend.torch import elastic


def assert_is_trained(state, seed):
    expected = RandomState(seed)
    expected.train()
    for (name, actual), (_, wanted) in zip(
        state.describe()[2], expected.describe()[2], strict=True
    ):
        assert actual == wanted, f"seed {seed}, on {dist.get_world_size()} ranks: {name}"


def train_and_check(job, seed, interrupt=lambda: None, **options):
    """Returns how many steps this entry into the function took."""
    state, steps = RandomState(seed), 0
    for step in job.steps(3, **state.objects(), **options):
        steps += 1
        if step == 0:
            state.train()
        elif step == 2 and steps == 3:
            dist.barrier()
            interrupt()
    assert_is_trained(state, seed)
    return steps


def fail_a_call():
    raise ringmend.PeerLostError("so that the function runs again at the same size")


def test_from_a_snapshot_at_the_same_size_and_from_a_checkpoint_at_any(tmp_path, is_long):
    def main(first_seed):
        with ringmend.init() as group:
            for seed in range(first_seed, first_seed + 25):
                print(f"seed {seed}")
                first, second = random.Random(seed).choices([1, 2, 3, 4], k=2)
                options = {"group": group, "directory": tmp_path / str(seed)}
                assert elastic(train_and_check, sizes=[first], **options)(seed, fail_a_call) in (
                    None,
                    1,
                    2,
                )
                assert elastic(train_and_check, sizes=[second], **options)(seed) in (None, 0)
        return True

    for first_seed in range(0, 200 if is_long else 25, 25):
        assert run_job(functools.partial(main, first_seed), 4) == dict.fromkeys(range(4), True)


@pytest.mark.parametrize(("seed", "size"), [(1000, 4), (1001, 3), (1002, 2), (1003, 4)])
def test_from_a_snapshot_at_a_smaller_size(seed, size):
    def kill_the_last():
        if dist.get_rank() == size - 1:
            die()
        dist.barrier()

    steps = run_job(lambda: elastic(train_and_check)(seed, kill_the_last), size)
    assert len(steps) == size - 1
    assert set(steps.values()) <= {1, 2}
