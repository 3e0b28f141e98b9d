"""DDP, FSDP2 and DeviceMesh: the same weights as over Gloo, overlap, and lost ranks."""

import functools
import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
from jobs import die, processes, run_processes, signal_soon
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch_jobs import run_torch

import ringmend
from ringmend.torch._compat.futures import FUTURES_HOLD_ERRORS

UNFINISHED = (RuntimeError, "unmarked_param_indices|Expected to have finished reduction")


def network(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 31), *middle, nn.Tanh(), nn.Linear(31, 17), nn.Linear(17, 1))


def train(model, rank, steps=6, batch=lambda: torch.randn(16, 8)):
    """Returns the weights."""
    torch.manual_seed(rank + 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        (model(batch()) - 1).square().mean().backward()
        optimizer.step()
    return weights_of(model)


def weights_of(model):
    whole = [p.full_tensor() if isinstance(p, DTensor) else p for p in model.parameters()]
    return torch.cat([p.detach().flatten() for p in whole]).numpy()


def ddp(rank):
    model = DistributedDataParallel(network(nn.BatchNorm1d(31)), bucket_cap_mb=0.001)
    return train(model, rank)


def fsdp(rank, shape=None):
    shape = shape or (dist.get_world_size(),)
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
    model = network()
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    return train(model, rank)


def hybrid_fsdp(rank):
    return fsdp(rank, (2, 2))


def compiled_ddp(rank):
    model = DistributedDataParallel(network(nn.BatchNorm1d(31)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    @torch.compile(backend="eager")
    def step(batch):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    torch.manual_seed(rank)
    for _ in range(3):
        step(torch.randn(16, 8))
    return weights_of(model)


def ddp_with_uneven_inputs(rank):
    model = DistributedDataParallel(network(), find_unused_parameters=True)
    with model.join():
        train(model, rank, steps=[5, 5, 5, 3][rank])
    return weights_of(model)


def ddp_with_sparse_gradients(rank):
    torch.manual_seed(0)
    model = DistributedDataParallel(nn.Sequential(nn.Embedding(50, 8, sparse=True), network()))
    return train(model, rank, batch=lambda: torch.randint(50, [16]))


def ddp_with_power_sgd(rank):
    """Its hook starts collectives, and waits for them, inside the callbacks of futures."""
    model = DistributedDataParallel(network())
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return train(model, rank)


@pytest.mark.parametrize(
    ("training", "size"),
    [
        *((training, size) for training in (ddp, fsdp) for size in (2, 3)),
        (hybrid_fsdp, 4),
        (compiled_ddp, 2),
        (ddp_with_uneven_inputs, 4),
        (ddp_with_sparse_gradients, 3),
        (ddp_with_power_sgd, 2),
    ],
)
def test_same_weights_as_over_gloo(training, size):
    expected = run_torch(training, size, backend="gloo")[0]
    for daemons in (False, True):
        first, *others = run_torch(training, size, daemons)
        print(f"largest difference from Gloo: {np.abs(first - expected).max():.1e}")
        np.testing.assert_allclose(first, expected, rtol=0, atol=1e-6)
        assert all(np.array_equal(first, other) for other in others)


def test_fsdp_reaches_the_weights_of_one_process_with_all_the_data():
    def alone(_rank):
        sources = [torch.Generator().manual_seed(rank + 1) for rank in range(3)]
        return train(
            network(),
            0,
            batch=lambda: torch.cat([torch.randn(16, 8, generator=s) for s in sources]),
        )

    expected = run_processes(alone, [{}])[0]
    np.testing.assert_allclose(run_torch(fsdp)[0], expected, rtol=0, atol=1e-6)


def test_buckets_are_reduced_while_backward_goes_on():
    rank_0_reached_the_first_layer = processes.Event()

    def rank(me):
        model = DistributedDataParallel(network(), bucket_cap_mb=0.0001)
        train(model, me, steps=2)  # DDP settles on its buckets.
        futures = []

        def reduce(_state, bucket):
            futures.append(dist.all_reduce(bucket.buffer(), async_op=True).get_future())
            result = torch.futures.Future()
            result.set_result(bucket.buffer())
            return result

        def in_the_first_layer(_gradient):
            # Rank 1 has not begun, so starting the earlier buckets did not wait for it...
            assert not futures[0].done()
            rank_0_reached_the_first_layer.set()
            # ...and they finish with no help from this thread.
            torch.futures.wait_all(futures)

        model.register_comm_hook(None, reduce)
        loss = model(torch.ones(1, 8)).sum()
        if me == 0:
            model.module[0].weight.register_hook(in_the_first_layer)
        else:
            rank_0_reached_the_first_layer.wait()
        loss.backward()
        return len(futures)

    assert min(run_torch(rank, 2)) > 1


def test_collectives_started_by_a_hooks_callbacks_have_one_order_on_all_ranks():
    def rank(me):
        def reduce_twice(_state, bucket):
            def again(future):
                time.sleep(0.02 * me)  # Only rank 1's backward pass could run ahead.
                return default_hooks._allreduce_fut(None, future.value()).wait()

            time.sleep(0.01)
            return default_hooks.allreduce_hook(None, bucket).then(again)

        model = DistributedDataParallel(network(), bucket_cap_mb=0.0001)
        model.register_comm_hook(None, reduce_twice)
        return train(model, me, steps=3)

    expected = run_torch(lambda me: train(DistributedDataParallel(network()), me, steps=3), 2)
    np.testing.assert_allclose(run_torch(rank, 2), expected, rtol=0, atol=1e-6)


def wrap_in_ddp_with_a_hook(model):
    model = DistributedDataParallel(model)
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    return model


def wrap_in_fsdp(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (3,)))


@pytest.mark.parametrize("wrap", [DistributedDataParallel, wrap_in_ddp_with_a_hook, wrap_in_fsdp])
def test_backward_raises_the_loss_of_a_rank(daemons, wrap):
    forward_done = processes.Barrier(3)

    def rank(me):
        model = wrap(network())
        train(model, me, steps=2)
        loss = model(torch.ones(1, 8)).sum()
        forward_done.wait()
        if me == 1:
            die()
        with pytest.raises(ringmend.PeerLostError, match="rank 1") as caught:
            loss.backward()
        if wrap is not wrap_in_fsdp:
            # Where futures cannot hold errors, DDP finds its last reduction unfinished.
            error = (ringmend.PeerLostError, "rank 1") if FUTURES_HOLD_ERRORS else UNFINISHED
            with pytest.raises(error[0], match=error[1]):
                train(model, me, steps=1)
        return caught.value.ranks

    assert run_torch(rank, daemons=daemons, killed=[1]) == [[1], None, [1]]


def test_a_failed_bucket_reaches_callbacks_and_leaves_a_fused_optimizer_unrun():
    forward_done = processes.Barrier(2)

    def rank(me):
        seen = []

        def look(future):
            try:
                return future.value()
            except ringmend.PeerLostError as error:
                seen.append(error.ranks)
                raise

        def reduce(_state, bucket):
            return default_hooks.allreduce_hook(None, bucket).then(look)

        model = DistributedDataParallel(network())
        model.register_comm_hook(None, reduce)
        fused = DistributedDataParallel(network())
        fused._register_fused_optim(torch.optim.SGD, 0.1)
        losses = [each(torch.ones(1, 8)).sum() for each in (model, fused)]
        forward_done.wait()
        if me == 1:
            die()
        for loss in losses:
            with pytest.raises(ringmend.PeerLostError, match="rank 1"):
                loss.backward()
        np.testing.assert_array_equal(weights_of(fused), weights_of(network()))
        return seen

    assert run_torch(rank, 2, killed=[1])[0] == [[1]]


def backward_through_a_callback_that_waits():
    def reduce_twice(_state, bucket):
        def again(future):
            return default_hooks._allreduce_fut(None, future.value()).wait()

        return default_hooks.allreduce_hook(alone, bucket).then(again)

    alone = dist.new_group([0], use_local_synchronization=True)
    model = DistributedDataParallel(network(), process_group=alone)
    model.register_comm_hook(None, reduce_twice)
    loss = model(torch.ones(1, 8)).sum()
    return lambda: (loss.backward(), model)  # DDP stops reducing once the model is freed.


def pending_future():
    return dist.all_reduce(torch.ones(1), async_op=True).get_future()


@pytest.mark.parametrize(
    "prepare",
    [
        lambda: pending_future().then(lambda _: 1).then(lambda _: 2).wait,
        lambda: functools.partial(torch.futures.wait_all, [pending_future()]),
        lambda: dist.barrier(async_op=True).get_future_result().wait,
        backward_through_a_callback_that_waits,
    ],
    ids=["then", "wait_all", "result", "callback"],
)
def test_ctrl_c_ends_a_wait_for_a_future(prepare):
    def rank(me):
        if me == 0:
            wait = prepare()
            with pytest.raises(KeyboardInterrupt):
                signal_soon()
                wait()
            dist.group.WORLD.abort()
        else:
            with pytest.raises(ringmend.PeerLostError, match="rank 0"):
                dist.recv(torch.ones(1), 0)

    run_torch(rank, 2)


def test_ctrl_c_ends_a_backward_pass_that_waits_for_a_peer():
    def rank(me):
        model = DistributedDataParallel(network())
        if me == 0:
            loss = model(torch.ones(1, 8)).sum()
            with pytest.raises(KeyboardInterrupt):
                signal_soon()
                loss.backward()
        else:
            with pytest.raises(ringmend.PeerLostError, match="rank 0"):
                dist.recv(torch.ones(1), 0)

    run_torch(rank, 2)
