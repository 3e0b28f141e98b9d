"""What torch's own backends offer beside collectives, and backends side by side."""

import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from jobs import PATIENCE, die, processes, run_processes
from torch._C._distributed_c10d import WorkResult
from torch_jobs import UNSORTED, monitored_barrier, needs_torch, run_torch, torch_environments

import ringmend
from ringmend.torch._compat import TORCH_VERSION
from ringmend.torch._compat.c10d import SPLITTING_SINCE


def count_ranks(group=None):
    x = torch.ones(1)
    dist.all_reduce(x, group=group)
    return x.item()


def test_nan_check_refuses_only_what_a_rank_would_send(monkeypatch):
    def rank(me):
        with pytest.raises(RuntimeError, match="NaN found in the input of all_reduce"):
            dist.all_reduce(torch.tensor([torch.nan]))
        with pytest.raises(RuntimeError, match="NaN found in the input of all_reduce"):
            dist.all_reduce(torch.tensor([torch.nan]).to_sparse())
        dist.all_reduce(torch.ones(1).to_sparse())
        x = torch.tensor([torch.nan if me else 1.0])
        dist.broadcast(x, 0)
        dist.all_gather([torch.tensor([torch.nan]) for _ in range(2)], x)
        dist.recv(x.fill_(torch.nan), 0) if me else dist.send(x, 1)
        return x.item()

    monkeypatch.setenv("TORCH_DIST_NAN_CHECK", "1")
    assert run_torch(rank, 2) == [1, 1]


@needs_torch((2, 16), "a way to split a group of a backend in Python")
def test_device_id_is_bound_to_the_group_and_its_subgroups():
    def rank(me):
        device = torch.device("cpu:0")
        dist.init_process_group("ringmend", device_id=device)
        assert dist.group.WORLD.bound_device_id == device
        for group in (dist.new_group([1]), dist.split_group(split_ranks=[[1]])):
            if me == 1:
                assert (group.bound_device_id, count_ranks(group)) == (device, 1)
        dist.barrier()
        dist.destroy_process_group()

    with torch_environments(2) as environments:
        run_processes(rank, environments)


@needs_torch((2, 16), "a way to split a group of a backend in Python")
def test_split_group():
    def rank(me):
        half = dist.split_group(split_ranks=[[2, 0], [1]], group_desc="half")
        ranks = [torch.zeros(1) for _ in range(half.size())]
        dist.all_gather(ranks, torch.tensor([float(me)]), half)
        first = dist.split_group(half, [[0]])
        alone = first != dist.GroupMember.NON_GROUP_MEMBER and count_ranks(first)
        return [x.item() for x in ranks], half.group_desc, alone

    assert run_torch(rank) == [([2, 0], "half", False), ([1], "half", 1), ([2, 0], "half", 1)]


def test_sequence_numbers_and_future_results():
    def rank(me):
        short = dist.new_group(timeout=timedelta(milliseconds=100))
        count_ranks()
        work = dist.barrier(async_op=True)
        assert WorkResult(work.get_future_result().wait()) == WorkResult.SUCCESS
        assert work._get_sequence_number() == dist.group.WORLD._get_sequence_number_for_group() == 2
        if me == 0:
            late = dist.barrier(short, async_op=True).get_future_result()
            assert WorkResult(late.wait()) == WorkResult.TIMEOUT
        dist.barrier()
        if me == 1:
            dist.recv(torch.ones(1), 0)
            die()
        dist.isend(torch.ones(1), 1)
        return WorkResult(dist.barrier(async_op=True).get_future_result().wait()).name

    assert run_torch(rank, 2, killed=[1])[0] == "COMM_ERROR"


def test_float8_moves_but_is_not_reduced():
    def rank(me):
        def own():
            return torch.tensor([[me, 0.5], [2, 4]]).to(torch.float8_e4m3fn).T

        x, parts = own(), [own(), own()]
        dist.broadcast(x, 1)
        assert x[0, 0].item() == 1
        work = dist.all_gather(parts, own(), async_op=True)
        assert [part[0, 0].item() for part in work.get_future().wait()] == [0, 1]
        dist.recv(x, 0) if me else dist.send(own(), 1)
        with pytest.raises(TypeError, match="unsupported type"):
            dist.all_reduce(own())
        return x.float().tolist()

    assert run_torch(rank, 2)[1] == [[0, 2], [0.5, 4]]


def test_the_profiler_has_an_event_for_each_call():
    def rank(me):
        with torch.autograd.profiler.profile(record_shapes=True) as profile:
            x = torch.ones(1)
            dist.all_reduce(x)
            dist.broadcast(x, 0, async_op=True).get_future().wait()
            dist.recv(x, 0) if me else dist.send(x, 1)
        events = [event for event in profile.function_events if "ringmend" in event.name]
        assert events[0].input_shapes == [[1]]
        return [event.name for event in events]

    expected = [f"ringmend:{name}" for name in ("all_reduce", "broadcast", "recv", "wait")]
    assert run_torch(rank, 2)[1] == expected


@pytest.mark.parametrize("backend", ["cpu:gloo,cuda:ringmend", "cuda:ringmend,cpu:gloo"])
def test_async_save_runs_on_gloo_while_ringmend_trains(backend, tmp_path):
    def rank(me):
        world, state = dist.group.WORLD, {"w": torch.arange(3.0)}
        assert isinstance(world._get_backend(torch.device("cpu")), dist.ProcessGroupGloo)
        saving = dcp.async_save(state, checkpoint_id=tmp_path)
        saved = threading.Event()
        saving.add_done_callback(lambda _: saved.set())
        # Without a GPU, this is the way to the group that would get the CUDA tensors.
        done = torch.tensor([False])
        while not done:
            world.group.all_reduce(done.fill_(saved.is_set()), "min")
        saving.result()
        assert world._get_sequence_number_for_group() == 0
        dcp.load(state := {"w": torch.zeros(3)}, checkpoint_id=tmp_path)
        monitored_barrier()
        return state["w"].tolist(), count_ranks(dist.new_group([0, 1]))

    assert run_torch(rank, 2, backend=backend) == [([0, 1, 2], 2)] * 2


def test_ringmend_may_serve_the_cpu_beside_another_backend():
    def rank(me):
        world = dist.group.WORLD
        assert isinstance(world._get_backend(torch.device("cuda")), dist.ProcessGroupGloo)
        assert count_ranks() == 2
        if TORCH_VERSION >= SPLITTING_SINCE:
            assert count_ranks(dist.split_group(split_ranks=[[0], [1]])) == 1
        with pytest.raises(ringmend.MismatchError):
            dist.all_reduce(torch.ones(1 + me))

    run_torch(rank, 2, backend="cpu:ringmend,cuda:gloo")


def test_aborting_a_subgroup_ends_only_that_group(daemons):
    def rank(me):
        pair = dist.new_group([0, 1])
        if me < 2:
            assert count_ranks(pair) == 2
        if me == 0:
            pending = dist.irecv(torch.ones(1), 1, pair)
            dist.distributed_c10d._abort_process_group(pair)
            with pytest.raises(ringmend.Error, match="this rank has aborted the group"):
                pending.wait()
        elif me == 1:
            with pytest.raises(ringmend.PeerLostError, match="rank 0 has aborted") as caught:
                count_ranks(pair)
            assert caught.value.ranks == [0]
        return count_ranks()

    assert run_torch(rank, daemons=daemons) == [3, 3, 3]


def test_a_group_inside_a_gloo_job_names_the_global_ranks(capfd):
    broadcast_done = processes.Event()

    def rank(me):
        pair = dist.new_group([3, 2], backend="ringmend", **UNSORTED)
        dist.barrier()
        if me < 2:
            return None
        x = torch.tensor([me])
        dist.broadcast(x, 3, pair)
        assert x.item() == 3
        if me == 3:
            assert broadcast_done.wait(PATIENCE)
            die()
        broadcast_done.set()
        with pytest.raises(ringmend.PeerLostError, match="lost rank 3") as caught:
            count_ranks(pair)
        return caught.value.ranks

    assert run_torch(rank, 4, backend="gloo", killed=[3])[2] == [3]
    assert "ringmend[2]: lost rank 3" in capfd.readouterr().err
