"""torch.distributed's calls, beyond what PyTorch's own suite runs for a third-party backend."""

import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from jobs import die, processes, run_command, run_script
from torch_jobs import (
    all_gather_single,
    monitored_barrier,
    needs_torch,
    reduce_scatter_single,
    run_torch,
)

import ringmend


def check_layouts(group):
    """Every call whose result depends on the order of the group's ranks."""
    me, size = dist.get_rank(group), dist.get_world_size(group)
    own, row = torch.tensor([me]), torch.arange(size) + 10 * me
    ascending = list(range(size))
    total = 10 * sum(ascending) + size * me
    out, one = torch.empty(size, dtype=torch.int64), torch.empty(1, dtype=torch.int64)

    all_gather_single(out, own, group)
    assert out.tolist() == ascending
    parts = [torch.empty(r + 1) for r in ascending]
    dist.all_gather(parts, torch.full([me + 1], float(me)), group)
    assert [part.tolist() for part in parts] == [[r] * (r + 1) for r in ascending]
    reduce_scatter_single(one, row, group=group)
    assert one.item() == total
    dist.reduce_scatter(one.zero_(), list(row.split(1)), group=group)
    assert one.item() == total
    dist.all_to_all_single(out, row, group=group)
    assert out.tolist() == [10 * r + me for r in ascending]
    dist.all_to_all(list(out.zero_().split(1)), list(row.split(1)), group)
    assert out.tolist() == [10 * r + me for r in ascending]
    uneven, counts = torch.empty(sum(ascending), 2), ascending
    dist.all_to_all_single(uneven, torch.full([size * me, 2], 1.0 * me), counts, [me] * size, group)
    assert uneven[:, 0].tolist() == [r for r in ascending for _ in range(r)]
    dist.scatter(one, list(row.split(1)) if me == 0 else None, group=group, group_src=0)
    assert one.item() == me
    out.zero_()
    dist.gather(own, list(out.split(1)) if me == 0 else None, group=group, group_dst=0)
    assert out.tolist() == (ascending if me == 0 else [0] * size)
    dist.broadcast(own, group=group, group_src=1)
    assert own.item() == 1


def test_layouts_in_the_default_group_and_a_subgroup(daemons):
    def rank(me):
        check_layouts(None)
        pair = dist.new_group([0, 2])
        if me != 1:
            check_layouts(pair)

    run_torch(rank, daemons=daemons)


@needs_torch((2, 12), "sort_ranks")
def test_a_group_whose_ranks_are_not_sorted():
    def rank(me):
        group = dist.new_group([2, 0, 1], sort_ranks=False)
        check_layouts(group)
        if me == 2:
            dist.send(torch.ones(1), 0, group)
        elif me == 0:
            assert dist.recv(torch.ones(1), group=group) == 2

    run_torch(rank)


def test_reductions_and_sparse_tensors():
    def rank(me):
        x = torch.tensor([1.0 + me])
        counts = torch.tensor([1, -1]) * (dist.get_rank() == 0) * (2 * dist.get_world_size() - 1)
        dist.all_reduce(counts, dist.ReduceOp.AVG)
        assert counts.tolist() == [1, -1]  # Rounded towards zero, as by NCCL.
        pair = [torch.tensor([me]), torch.tensor([-2 * me], dtype=torch.int32)]
        with dist._coalescing_manager():
            for count in pair:
                dist.all_reduce(count, dist.ReduceOp.AVG)
        assert [count.item() for count in pair] == [1, -2]
        dist.all_reduce(x, dist.ReduceOp.AVG)
        assert x.item() == 2
        dist.all_reduce(x, dist._make_nccl_premul_sum(0.5))
        assert x.item() == 3
        with pytest.raises(ValueError, match=r"band.*float32"):
            dist.all_reduce(x, dist.ReduceOp.BAND)

        with pytest.raises(TypeError, match="negative view"):
            dist.all_reduce(torch.tensor([1 + 2j]).conj().imag)

        dense = torch.eye(3)[:, :2] * (torch.arange(3) < me)[:, None]
        sparse = dense.to_sparse(1)
        dist.all_reduce(sparse)
        assert sparse.to_dense().tolist() == [[2, 0], [0, 1], [0, 0]]

    run_torch(rank)


@pytest.mark.parametrize("device", [None, torch.device("cpu")])
def test_coalescing(device):
    def rank(me):
        xs = [torch.tensor([1.0]), torch.tensor([me, 1])]
        with dist._coalescing_manager(device=device, async_ops=True) as pending:
            for x in xs:
                dist.all_reduce(x)
        pending.wait()
        assert [x.tolist() for x in xs] == [[2], [1, 2]]

        wholes = [torch.empty(2), torch.empty(4, dtype=torch.int64)]
        with dist._coalescing_manager(device=device):
            for whole, x in zip(wholes, xs, strict=True):
                all_gather_single(whole, x)
        with dist._coalescing_manager(device=device):
            for whole, x in zip(wholes, xs, strict=True):
                reduce_scatter_single(x, whole)
        assert [x.tolist() for x in xs] == [[4], [2, 4]]

    run_torch(rank, 2)


def test_batched_sends_with_tags(daemons):
    def rank(me):
        got = [torch.zeros(1), torch.zeros(1)]
        ops = [
            dist.P2POp(dist.isend, torch.tensor([me + t / 2]), (me + 1) % 3, tag=t) for t in (0, 1)
        ]
        ops += [dist.P2POp(dist.irecv, got[t], (me - 1) % 3, tag=t) for t in (1, 0)]
        for work in dist.batch_isend_irecv(ops):
            work.wait()
        return [x.item() for x in got]

    assert run_torch(rank, daemons=daemons) == [[2, 2.5], [0, 0.5], [1, 1.5]]


def test_functional_collectives_and_the_short_forms_of_methods():
    def rank(me):
        world, x = dist.group.WORLD, torch.tensor([1.0, 2.0])
        assert functional.all_reduce(x, "sum", world).tolist() == [2, 4]
        assert functional.all_to_all_single(x, None, None, world).tolist() == [me + 1] * 2
        pending = functional.all_reduce(x, "sum", world)
        dist.all_reduce(pending)
        assert pending.tolist() == [4, 8]

        world.allreduce(x).wait()
        world.allreduce([x], dist.ReduceOp.PRODUCT).wait()
        world.broadcast(x.add_(me), root=1).wait()
        world.barrier().wait()
        assert x.tolist() == [5, 17]
        assert (world.name(), world.group_desc) == ("ringmend", "default_pg")

    run_torch(rank, 2)


def test_work_is_pending_until_the_peer_arrives():
    def rank(me):
        x = torch.ones(1)
        if me == 1:
            dist.recv(torch.ones(1), 0)
        work = dist.all_reduce(x, async_op=True)
        doubled = work.get_future().then(lambda future: future.value()[0] * 2)
        if me == 0:
            with pytest.raises(ringmend.TimeoutError, match="pending"):
                work.wait(timedelta(milliseconds=50))
            assert not work.is_completed()
            assert not doubled.done()
            dist.isend(torch.ones(1), 1).get_future().wait()
        assert doubled.wait().item() == 4
        assert work.is_completed()
        assert work.is_success()
        assert work.result()[0] is x

    run_torch(rank, 2)


def test_a_future_completes_after_the_group_is_destroyed():
    def rank(_me):
        first, second = (dist.all_reduce(torch.ones(1), async_op=True) for _ in range(2))
        first.get_future()
        dist.destroy_process_group()
        return second.get_future().wait()[0].item()

    assert run_torch(rank, 2) == [2, 2]


def test_a_script_that_gives_up_on_a_pending_call_exits():
    result = run_script(
        """
        import datetime, torch, torch.distributed as dist, ringmend.torch
        dist.init_process_group("ringmend")
        work = dist.irecv(torch.ones(1), 1 - dist.get_rank())
        work.get_future().then(lambda future: print("callback ran"))
        work.wait(datetime.timedelta(seconds=0.1) if dist.get_rank() == 0 else None)
        """
    )
    assert result.returncode == 1
    assert "[0] callback ran" in result.stdout
    assert "lost rank 0" in result.stdout


def test_a_future_holds_the_error():
    def rank(me):
        if me == 1:
            die()
        work = dist.all_reduce(torch.ones(1), async_op=True)
        with pytest.raises(RuntimeError, match="rank 1"):
            work.get_future().then(lambda future: future.value()).wait()
        with pytest.raises(ringmend.PeerLostError):
            work.get_future().wait()
        return work.exception().ranks

    assert run_torch(rank, 2, killed=[1])[0] == [1]


@pytest.mark.parametrize("monitored", [False, True])
def test_timeouts_name_the_late_rank(monitored):
    gave_up = processes.Barrier(2)

    def rank(me):
        short = timedelta(milliseconds=300)
        group = dist.new_group(timeout=None if monitored else short)
        if me == 0:
            with pytest.raises(ringmend.TimeoutError, match="rank 1"):
                monitored_barrier(group, short) if monitored else dist.barrier(group)
        gave_up.wait(timeout=60)

    run_torch(rank, 2)


def test_pytorchs_own_suite():
    driver = Path(__file__).with_name("torch_suite.py")
    assert run_command(sys.executable, driver, "ringmend", "--ranks", 3).returncode == 0
