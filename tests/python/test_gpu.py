"""CUDA arrays against the double of tests/gpu, and torch's on a real GPU where there is one."""

import contextlib
import ctypes
import itertools
import os
import runpy
import subprocess
import sys
import threading
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from jobs import ROOT, run_command, run_ranks, run_script
from support.processes import BIN
from torch_jobs import run_torch

from ringmend.torch._backend import future as _future
from ringmend.torch._backend import streams as _streams

DOUBLE = BIN / "gpu-double"
TORCH_JOB = ROOT / "tests/gpu/torch_job.py"
needs_double = pytest.mark.skipif(not DOUBLE.exists(), reason="built without the CUDA toolkit")


@pytest.fixture
def double(monkeypatch):
    """For new processes. This one may have loaded the real NCCL with torch."""
    monkeypatch.setenv("LD_LIBRARY_PATH", str(DOUBLE))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")


@needs_double
@pytest.mark.parametrize("flags", [["--embedded"], []], ids=["embedded", "daemons"])
def test_dlpack_arrays_are_ordered_on_their_streams(double, flags):
    job = run_command(
        "ringmend", "run", "-n", 2, *flags, "--", sys.executable, ROOT / "tests/gpu/dlpack_job.py"
    )
    assert job.returncode == 0
    assert job.stdout.count("passed") == 2


@needs_double
@pytest.mark.parametrize("flags", [["--embedded"], []], ids=["embedded", "daemons"])
def test_a_replacement_gets_the_gpu_tensors_and_nccl_grows(double, flags, tmp_path, monkeypatch):
    monkeypatch.setenv("GPU_DOUBLE_FAULTS", "trace,version=22902")
    flags = [*flags, "--on-failure", "continue", "--respawn", 1]
    script = ROOT / "tests/gpu/sync_job.py"
    job = run_command("ringmend", "run", "-n", 3, *flags, "--", sys.executable, script, tmp_path)
    assert job.returncode == 0
    assert job.stdout.count("passed") == 3
    assert "double:" not in job.stdout
    assert job.stdout.count("nccl: shrink to 2") == 2
    assert job.stdout.count("nccl: grow to 3") == 3


@needs_double
def test_nccl_gets_the_configuration_and_takes_the_backends_streams(double, monkeypatch):
    monkeypatch.setenv("GPU_DOUBLE_FAULTS", "trace")
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/gpu"), prepend=os.pathsep)
    # torch would bring its own NCCL, so the module is loaded without it.
    job = run_script(
        f"""
        import ctypes, runpy, sys
        from unittest import mock
        import numpy as np
        import ringmend
        from dlpack_job import Driver

        driver = Driver(0)
        with mock.patch.dict(sys.modules, torch=mock.MagicMock()):
            (handle,) = runpy.run_path({_streams.__file__!r})["create_streams"](0, 1)
        with ringmend.init() as group:
            assert group._native.configure_nccl(1, 4, 0, "")
            x = driver.write_late(np.ones(3, np.float32), ctypes.c_void_p(handle))
            x.__cuda_stream__ = lambda: (0, handle)
            group.all_reduce(x)
            assert driver.read(x, ctypes.c_void_p(handle)).tolist() == [2, 2, 2]
        """,
        "--embedded",
    )
    assert job.returncode == 0
    assert job.stdout.count("nccl: at most 4 CTAs") == 2


@pytest.mark.skipif(not dist.is_nccl_available(), reason="torch was built without NCCL")
def test_torchs_nccl_options_reach_the_group(daemons):
    def rank(_):
        options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
        options.config.max_ctas = 4
        native = type(dist.group.WORLD.group._native)
        original, given = native.configure_nccl, []

        def configure(self, *fields):
            given.append(fields)
            return original(self, *fields)

        with (
            warnings.catch_warnings(record=True) as caught,
            mock.patch.object(native, "configure_nccl", configure),
        ):
            warnings.simplefilter("always")
            group = dist.new_group(pg_options=options)
        assert [fields[1] for fields in given] == [4]
        assert any("pg_options" in str(warning.message) for warning in caught) == daemons
        x = torch.ones(1)
        dist.all_reduce(x, group=group)
        return x.item()

    assert run_torch(rank, size=2, daemons=daemons) == [2, 2]


def test_without_a_gpu_the_error_says_what_is_missing():
    array = runpy.run_path(ROOT / "tests/gpu/dlpack_job.py")["DeviceArray"]

    def rank(group):
        with pytest.raises(ValueError, match=r"GPU tensors need |takes no GPU tensors"):
            group.all_reduce(array(ctypes.c_void_p(4096), 4, device=0))
        x = np.ones(1)
        group.all_reduce(x)
        return x[0]

    assert run_ranks(rank, size=2) == [2, 2]


@needs_double
def test_compare_times_gpu_tensors_beside_plain_nccl(double, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}/bench:{ROOT}/tests", prepend=os.pathsep)
    flags = ["--sizes=1K", "--rounds=1", "--seconds=0.001", "--collectives=all-reduce,all-gather"]
    run = run_command(sys.executable, "-m", "harness.compare", "gpu", *flags)
    assert run.returncode == 0
    assert run.stdout.count("| CUDA tensors / Plain NCCL ") == 2
    assert run.stdout.count("| CUDA tensors, daemons / Plain NCCL ") == 2


@contextlib.contextmanager
def pretended_streams():
    """Sends host tensors down the backend's CUDA path. Yields the stream that computes.

    Its `pool` has the streams that torch would hand out, and `strays` the threads that would have
    made a context on GPU 0.
    """
    main, current = mock.Mock(pool=[mock.Mock() for _ in range(32)], strays=[]), threading.local()
    current.has_device = True
    pool = itertools.cycle(main.pool)

    @contextlib.contextmanager
    def setting(name, value, default):
        before = getattr(current, name, default)
        setattr(current, name, value)
        yield
        setattr(current, name, before)

    def using(stream):
        if not getattr(current, "has_device", False):
            main.strays.append(threading.current_thread().name)
        return setting("stream", stream, main)

    with (
        mock.patch.object(torch.Tensor, "is_cuda", True),
        mock.patch.object(torch.Tensor, "record_stream"),
        mock.patch.object(_future, "devices_of", return_value=[]),
        mock.patch.object(_streams, "create_streams", lambda index, count: range(count)),
        mock.patch.multiple(
            torch.cuda,
            Stream=lambda device, priority: next(pool),
            ExternalStream=lambda handle, device: mock.Mock(),
            current_stream=lambda device: getattr(current, "stream", main),
            device=lambda device: setting("has_device", True, False),
            stream=using,
        ),
    ):
        yield main


def test_futures_make_no_context_on_another_gpu():
    def rank(_):
        with pretended_streams() as main:
            dist.all_reduce(torch.ones(2, 3).T, async_op=True).get_future().wait()
            return main.strays

    assert run_torch(rank, size=2) == [[], []]


def test_side_streams_are_not_from_torchs_pool():
    def rank(_):
        with pretended_streams() as main:
            work = dist.all_reduce(torch.ones(3), async_op=True)
            work.wait()
            return work.calls[0].stream in main.pool

    assert run_torch(rank, size=2) == [False, False]


def test_torch_keeps_pending_calls_off_the_stream_that_computes():
    checks = runpy.run_path(TORCH_JOB)

    def rank(_):
        with pretended_streams() as main:
            work = dist.all_reduce(torch.ones(3), async_op=True)
            side = work.calls[0].stream
            side.wait_stream.assert_called_once_with(main)
            completed = threading.Event()
            work.get_future().then(lambda _: completed.set())
            assert completed.wait(60)
            main.wait_event.assert_not_called()
            work.wait()
            main.wait_event.assert_called_once_with(side.record_event())
            checks["check_calls"]("cpu")
            checks["check_ddp"]("cpu")

    run_torch(rank, size=2)


def test_torch_on_a_real_gpu(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    probe = subprocess.run([BIN / "gpu_rank", "probe"], capture_output=True, text=True, check=True)
    if "CUDA: OK" not in probe.stdout:
        pytest.skip(probe.stdout.splitlines()[1])
    job = run_command("ringmend", "run", "-n", 2, "--embedded", "--", sys.executable, TORCH_JOB)
    assert job.returncode == 0
