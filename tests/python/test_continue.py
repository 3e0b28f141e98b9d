"""on-failure=continue: sync, DDP with survive, and Replica."""

import os
import signal
import time
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from jobs import (
    PATIENCE,
    die,
    job_environments,
    processes,
    run_processes,
    run_ranks,
    signal_soon,
    with_a_replacement,
)
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch_jobs import reduce_scatter_single, run_torch

import ringmend
import ringmend.torch
from ringmend.torch._backend.tensors import broadcast_from_any


@pytest.fixture
def continuing(monkeypatch):
    monkeypatch.setenv("RINGMEND_ON_FAILURE", "continue")


def test_the_same_all_reduce_finishes_among_the_survivors(daemons):
    def main(group):
        assert group.continues
        group.barrier()
        if group.rank == 0:
            die()
        x = np.full(1_000_000, group.rank, dtype="float32")
        outcome = group.all_reduce(x, op="avg")
        return set(x.tolist()), outcome.members, group.members, group.index

    results = run_ranks(main, daemons=daemons, killed=[0], on_failure="continue")
    assert results[1:] == [({1.5}, [1, 2], [1, 2], 0), ({1.5}, [1, 2], [1, 2], 1)]


def test_ctrl_c_ends_a_wait_in_a_regroup():
    """Rank 2 is dead, and the regroup would wait an hour for the report of the frozen rank 1."""
    frozen = processes.Value("i")
    joined = processes.Semaphore(0)

    def main(rank):
        if rank == 1:
            frozen.value = os.getpid()
        group = ringmend.init()
        joined.release()
        if rank == 2:
            assert all(joined.acquire(timeout=PATIENCE) for _ in range(3))
            os.kill(frozen.value, signal.SIGSTOP)
            die()
        if rank == 1:
            time.sleep(PATIENCE)
        signal_soon()
        with pytest.raises(KeyboardInterrupt):
            group.barrier()

    with job_environments(3, on_failure="continue", failure_timeout="1h") as environments:
        run_processes(main, environments, killed=[1, 2])


def test_sync_without_a_newcomer_changes_nothing(daemons):
    def main(group):
        state = {"w": np.full(3, group.rank), "step": group.rank}
        synced = group.sync(state)
        assert synced["w"] is state["w"]
        assert not synced.admitted
        with pytest.raises(TypeError, match="'name' must be an array or a number, not str"):
            group.sync({"name": "text"})
        with pytest.raises(ValueError, match="'big' does not fit"):
            group.sync({"big": 2**63})
        return synced["w"].tolist(), synced["step"], group.continues

    assert run_ranks(main, size=2, daemons=daemons) == [([0] * 3, 0, False), ([1] * 3, 1, False)]


def test_a_replacement_gets_arrays_and_scalars():
    def main(is_replacement):
        with ringmend.init() as group:
            state = {"w": np.zeros(5), "step": 0, "best": 0, "warm": False}
            if not is_replacement:
                state = {"warm": True, "best": 0.25, "step": -(2**62), "w": np.arange(5.0)}
                if group.rank == 0:
                    die()
                group.barrier()
            for _ in range(PATIENCE * 100):
                state = group.sync(state)
                assert state.admitted == is_replacement
                if group.size == 3:
                    break
                time.sleep(0.01)
            return repr(sorted({**state, "w": state["w"].tolist()}.items()))

    expected = {"best": 0.25, "step": -(2**62), "w": [0.0, 1.0, 2.0, 3.0, 4.0], "warm": True}
    assert with_a_replacement(main) == [repr(list(expected.items()))] * 3


@pytest.mark.parametrize(
    ("own", "message"),
    [
        (
            {"w": np.zeros(4)},
            r"sync: 'w' is float64\[4\] on this replacement, but float64\[5\] on rank 1",
        ),
        (
            {"w": np.zeros(5), "v": np.zeros(5)},
            r"the job's state has other names than \['a', 'v', 'w'\]",
        ),
    ],
    ids=["shape", "names"],
)
def test_a_replacement_with_another_state_names_the_difference(own, message):
    refused = processes.Event()

    def main(is_replacement):
        with ringmend.init() as group:
            if is_replacement:
                with pytest.raises(ringmend.MismatchError, match=f"^{message}$"):
                    group.sync({"a": np.zeros(1), **own})
                return refused.set()
            if group.rank == 0:
                die()
            done = np.array([False])
            while not done:
                group.sync({"a": np.zeros(1), "w": np.zeros(5)})
                done[0] = refused.wait(0.01)
                group.all_reduce(done)
            return None

    with_a_replacement(main)


def network(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 31), *middle, nn.Tanh(), nn.Linear(31, 1))


def loss_of(model, step, ranks):
    """The mean of what each of `ranks` sees in `step`."""
    batches = [torch.randn(4, 8, generator=torch.manual_seed(step * 10 + rank)) for rank in ranks]
    return sum((model(batch) - 1).square().mean() for batch in batches) / len(ranks)


def weights_of(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach().numpy()


# DDP broadcasts its buckets from rank 0 before step 1, and its buffers before every step.
@pytest.mark.parametrize("last_step", [0, 2])
def test_ddp_with_survive_averages_over_the_survivors(continuing, last_step):
    def train(model, ranks_in):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step in range(5):
            optimizer.zero_grad()
            loss_of(model, step, ranks_in(step)).backward()
            optimizer.step()
        return weights_of(model)

    def main(rank):
        model = DistributedDataParallel(
            network(nn.BatchNorm1d(31)), find_unused_parameters=last_step > 0
        )
        ringmend.torch.survive(model)
        return train(model, lambda step: die() if rank == 0 and step > last_step else [rank])

    _, one, two = run_torch(main, daemons=True, killed=[0])
    alone = network(nn.BatchNorm1d(31))
    expected = train(alone, lambda step: [1, 2] if step > last_step else [0, 1, 2])
    np.testing.assert_array_equal(one, two)
    np.testing.assert_allclose(one, expected, atol=1e-5)


def test_survive_does_not_block_backward_on_a_bucket(continuing):
    """Rank 1 begins its backward pass only once rank 0's has passed all but the first layer."""
    passed = processes.Event()

    def main(rank):
        model = network(nn.Linear(31, 31))
        ddp = ringmend.torch.survive(DistributedDataParallel(model, bucket_cap_mb=1e-6))
        for step in range(2):  # DDP divides the gradients into buckets after the first.
            loss = loss_of(ddp, step, [rank])
            if (step, rank) == (1, 0):
                model[0].weight.register_hook(lambda _: passed.set())
            if (step, rank) == (1, 1):
                assert passed.wait(PATIENCE / 2)
            loss.backward()
        return model[0].weight.grad.tolist()

    first, second = run_torch(main, size=2)
    assert first == second


def test_new_groups_and_transfers_outlive_a_loss(continuing):
    def main(rank):
        shrinking, pair = dist.new_group([0, 1, 3]), dist.new_group([1, 2])
        options = ringmend.torch.Options(on_failure="abort")
        aborting = dist.new_group([2, 3], pg_options=options)
        if rank >= 2:
            part = torch.zeros(1)
            reduce_scatter_single(part, torch.tensor([2.0, 3.0]), group=aborting)
            assert part == 2 * rank
        dist.barrier()
        if rank == 3:
            die()
        x = torch.tensor([float(rank)])
        if rank == 2:
            with pytest.raises(ringmend.PeerLostError, match="rank 3"):
                dist.all_reduce(torch.ones(1), group=aborting)
            with pytest.raises(ringmend.PeerLostError, match="rank 3"):
                dist.recv(torch.ones(1), 3)
            dist.recv(x, 1, group=pair)
        else:
            dist.all_reduce(x, dist.ReduceOp.AVG, group=shrinking)
        if rank == 1:
            dist.send(x, 2, group=pair)
        dist.barrier()
        return x.item()

    assert run_torch(main, size=4, killed=[3]) == [0.5, 0.5, 0.5, None]
    with pytest.raises(ValueError, match="""must be "abort" or None, not 'stop'"""):
        ringmend.torch.Options(on_failure="stop")


def test_a_broadcast_from_any_is_repeated_by_a_rank_that_had_named_a_live_root():
    def main(group):
        group.barrier()
        if group.rank == 0:
            die()
        barrier = group.barrier(async_op=True)
        if group.rank == 1:  # Only this rank learns of the loss before it chooses the root.
            barrier.wait()
        x = torch.tensor([group.rank])
        broadcast_from_any(group, [x])
        return x.item()

    assert run_ranks(main, killed=[0], on_failure="continue") == [None, 1, 1]


def test_ddp_without_survive_and_fsdp_are_refused(continuing):
    def main(rank):
        replicated = DistributedDataParallel(network())
        with pytest.raises(ringmend.Error, match=r"ringmend\.torch\.survive"):
            loss_of(replicated, 0, [rank]).backward()
        with pytest.raises(ValueError, match="cannot reduce a sparse tensor"):
            dist.all_reduce(torch.ones(1).to_sparse())
        sharded = fully_shard(network(), mesh=init_device_mesh("cpu", (2,)))
        with pytest.raises(ringmend.Error, match="FSDP"):
            loss_of(sharded, 0, [rank]).backward()

    run_torch(main, size=2)


@pytest.mark.parametrize("async_op", [False, True])
def test_a_sum_that_lacks_a_lost_rank_warns_once(continuing, async_op):
    def main(rank):
        def reduce(op):
            work = dist.all_reduce(torch.ones(1), op, async_op=async_op)
            return work and work.wait()

        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            reduce(dist.ReduceOp.SUM)
            assert not caught
            dist.barrier()
            if rank == 2:
                die()
            for _ in range(2):
                reduce(dist.ReduceOp.SUM)
                (warning,) = caught
        return str(warning.message)

    for message in run_torch(main, killed=[2])[:2]:
        assert "over 2 of them, while get_world_size() is still 3" in message
        assert "ReduceOp.AVG" in message


def test_continue_warns_under_torchrun(monkeypatch):
    def main(_rank):
        with pytest.warns(RuntimeWarning, match="torchrun ends the survivors"):
            ringmend.init().close()

    monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", "error.json")
    with job_environments(1, on_failure="continue") as environments:
        run_processes(main, environments)


OPTIMIZERS = {
    "adam": lambda parameters: torch.optim.AdamW(parameters, lr=0.01, amsgrad=True),
    "momentum": lambda parameters: torch.optim.SGD(parameters, 0.05, momentum=0.9, dampening=0.5),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_replica_trains_as_one_process_would_through_a_replacement(name):
    def build():
        model = network()
        optimizer = OPTIMIZERS[name](model.parameters())
        return model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 3, gamma=0.9)

    def advance(model, optimizer, schedule, step, ranks):
        optimizer.zero_grad()
        loss_of(model, step, ranks).backward()
        optimizer.step()
        schedule.step()

    def main(is_replacement):
        model, optimizer, schedule = build()
        replica = ringmend.torch.Replica(model, optimizer, schedule)
        group, history = replica.group, []
        if group.rank != 0 or is_replacement:
            nn.init.zeros_(model[0].weight)  # The first rank's weights count.
        for step in replica.steps(PATIENCE * 100):
            if (group.rank, step, is_replacement) == (0, 4, False):
                die()
            advance(model, optimizer, schedule, step, [group.rank])
            history.append(group.members)
            time.sleep(0.01 if group.size < 3 else 0)
            if step > 4 and history[-5:] == [[0, 1, 2]] * 5:
                break
        group.close()
        return weights_of(model), history

    (one, history), (two, _), (new, _) = with_a_replacement(main)
    assert history[4] == [1, 2]
    alone = build()
    for step, members in enumerate(history):
        advance(*alone, step, members)
    np.testing.assert_array_equal(one, two)
    np.testing.assert_array_equal(one, new)
    np.testing.assert_allclose(one, weights_of(alone[0]), atol=1e-4)


def test_a_replica_starts_averaging_before_backward_ends():
    def main(group):
        unused = nn.Linear(1, 1)
        model = nn.Sequential(unused, nn.Linear(4, 1100), nn.Linear(1100, 1000))
        replica = ringmend.torch.Replica(model, torch.optim.SGD(model.parameters()), group=group)

        def await_the_last_layer(_gradient):
            deadline = time.monotonic() + PATIENCE / 2
            while model[2].bias.grad[0] != 1.5:
                assert time.monotonic() < deadline
                time.sleep(0.001)

        for _ in replica.steps(1):
            hidden = model[1](torch.ones(4))
            hidden.register_hook(await_the_last_layer)
            (model[2](hidden).sum() * (group.rank + 1)).backward()
        return unused.weight.grad.item()

    assert run_ranks(main, size=2, on_failure="continue") == [0, 0]
