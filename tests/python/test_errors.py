"""Bad arguments and settings, and each way in which a call fails."""

import ctypes
import os
import pickle
import signal
import time
from datetime import timedelta

import numpy as np
import pytest
import torch
from jobs import die, free_port, job_environments, processes, run_processes, run_ranks

import ringmend


def test_a_bad_argument_is_named_and_leaves_the_group_unharmed(daemons):
    def rank(group):
        x = np.ones(4)
        frozen = np.frombuffer(bytes(32))
        refused = [
            (TypeError, "x must be an array, not float", lambda: group.all_reduce(1.0)),
            (TypeError, r"x\[1\] must be an array", lambda: group.all_reduce([x, "1"])),
            (TypeError, "x must be an array, not None", lambda: group.all_reduce(None)),
            (TypeError, "out .*object", lambda: group.all_gather(np.zeros(8, object), x)),
            (TypeError, ">f4", lambda: group.all_reduce(np.ones(2, ">f4"))),
            (
                TypeError,
                "unsupported type.*128",
                lambda: group.all_reduce(np.ones(2, np.longdouble)),
            ),
            (TypeError, "conjugate", lambda: group.all_reduce((torch.ones(1) * 1j).conj())),
            (TypeError, "x ", lambda: group.all_reduce(torch.ones(1, device="meta"))),
            (ValueError, "read-only", lambda: group.all_reduce(frozen)),
            (ValueError, "read-only", lambda: group.all_reduce(frozen, async_op=True)),
            (ValueError, "overlap", lambda: group.all_to_all(x, x[::-1])),
            (ValueError, "mean", lambda: group.all_reduce(x, op="mean")),
            (ValueError, "avg.*int64", lambda: group.all_reduce(np.ones(1, int), op="avg")),
            (ValueError, "7", lambda: group.broadcast(x, root=7)),
            (ValueError, "timeout", lambda: group.barrier(timeout=float("nan"))),
            (ValueError, "-1", lambda: group.empty(-1)),
            (ValueError, ">f4", lambda: group.empty(1, ">f4")),
            (ValueError, "5", lambda: group.subgroup([group.rank, 5])),
        ]
        for error, text, call in refused:
            with pytest.raises(error, match=text):
                call()
        group.all_reduce(x)
        assert x.tolist() == [2] * 4

    run_ranks(rank, 2, daemons)


def test_settings_are_python_values(tmp_path):
    token = tmp_path / "token"
    token.write_text("a long enough secret\n")

    def alone(_rank):
        with free_port() as port:
            job = {"rank": np.int64(0), "peers": [f"127.0.0.1:{port}"]}
            for error, bad in [
                (ValueError, {"on_failure": "retry"}),
                (ValueError, {"failure_timeout": -1}),
                (ValueError, {"time_out": 1}),
                (TypeError, {"transport": object()}),
            ]:
                with pytest.raises(error, match=next(iter(bad)).replace("_", ".")):
                    ringmend.init(**job, **bad)
            good = {"probe_interval": 0.1, "failure_timeout": timedelta(seconds=20)}
            good |= {"timeout": "1m", "insecure": False, "token_file": token, "listen": None}
            with ringmend.init(**job, **good) as group:
                return group.members

    assert run_processes(alone, [{}]) == [[0]]


def test_connect_refuses_a_setting_that_contradicts_the_daemon():
    with job_environments(1, daemons=True, transport="tcp") as (environment,):

        def trainer(_rank):
            with pytest.raises(ringmend.MismatchError, match="transport"):
                ringmend.connect(environment["RINGMEND_WORKER"], transport="shm")
            with ringmend.connect(environment["RINGMEND_WORKER"]) as group:
                return group.size

        assert run_processes(trainer, [{}]) == [1]


def test_a_rank_that_never_starts_is_named():
    def present(_rank):
        with pytest.raises(ringmend.TimeoutError, match="rank 1") as caught:
            ringmend.init(join_timeout=0.5)
        return caught.value.ranks

    with job_environments(2) as environments:
        assert run_processes(present, environments[:1]) == [[1]]


def test_every_survivor_names_a_killed_rank(daemons):
    def rank(group):
        x = np.zeros(1 << 18)
        with pytest.raises(ringmend.PeerLostError, match="rank 2") as caught:
            for step in range(1000):
                if (group.rank, step) == (2, 3):
                    group.all_reduce(x, async_op=True)
                    die()
                group.all_reduce(x)
        with pytest.raises(ringmend.PeerLostError, match="rank 2"):
            group.barrier(async_op=True).wait()
        return caught.value.ranks

    assert run_ranks(rank, 4, daemons, killed=[2]) == [[2], [2], None, [2]]


def test_under_continue_members_changes_only_at_a_wait():
    def rank(group):
        if group.rank == 2:
            die()
        group.all_reduce(np.ones(1), async_op=True)  # Dropped.
        work = group.all_reduce(np.ones(1), async_op=True)
        while not work.done():
            time.sleep(0.01)
        later = group.all_reduce(np.ones(1), async_op=True)
        return group.members, work.wait().members, group.members, later.wait().members

    seen = run_ranks(rank, killed=[2], on_failure="continue")
    assert seen[:2] == [([0, 1, 2], [0, 1], [0, 1], [0, 1])] * 2


def test_a_frozen_rank_is_lost_and_learns_it_on_waking():
    pid = processes.Value("i")
    both_failed = processes.Barrier(2)

    def rank(group):
        if group.rank == 2:
            pid.value = os.getpid()
        group.barrier()
        if group.rank == 2:
            signal.raise_signal(signal.SIGSTOP)
        with pytest.raises(ringmend.Error) as caught:
            group.barrier()
            assert group.rank == 2  # The others made that call, so it may find their messages.
            group.barrier()
        if group.rank != 2:
            both_failed.wait()  # Woken sooner, rank 2 could still complete the other's call.
        if group.rank == 0:
            os.kill(pid.value, signal.SIGCONT)
        return type(caught.value)

    errors = run_ranks(rank, failure_timeout="2s")
    assert errors[:2] == [ringmend.PeerLostError] * 2
    assert errors[2] in (ringmend.EvictedError, ringmend.PeerLostError)


def test_holding_the_gil_is_not_death(daemons):
    def rank(group):
        if group.rank == 0:
            ctypes.PyDLL(None).sleep(5)  # Unlike CDLL, it keeps the GIL.
        return group.barrier().members

    assert run_ranks(rank, 2, daemons, failure_timeout="2s") == [[0, 1]] * 2


def test_a_mismatch_shows_both_versions_everywhere(daemons):
    def rank(group):
        x = np.ones((3, 2) if group.rank == 1 else (2, 3), "f")
        with pytest.raises(ringmend.MismatchError) as caught:
            group.all_reduce(x)
        assert (x == 1).all()
        return str(caught.value)

    for message in run_ranks(rank, daemons=daemons):
        assert "float32[2,3]" in message
        assert "float32[3,2]" in message


def test_a_timeout_names_the_late_rank(daemons):
    gave_up = processes.Barrier(3)

    def rank(group):
        late = None
        if group.rank != 1:
            with pytest.raises(ringmend.TimeoutError) as caught:
                group.barrier(timeout=2)
            late = caught.value.ranks
        gave_up.wait()
        return late

    assert run_ranks(rank, daemons=daemons) == [[1], None, [1]]


def test_errors_survive_pickling():
    error = pickle.loads(pickle.dumps(ringmend.PeerLostError("lost rank 2", [2])))
    assert (type(error), str(error), error.ranks) == (ringmend.PeerLostError, "lost rank 2", [2])
    assert isinstance(error, RuntimeError)
