"""CUDA arrays against the double of tests/gpu, and torch's on a real GPU where there is one."""

import contextlib
import ctypes
import os
import runpy
import subprocess
import sys
import threading
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from harness.processes import BIN
from jobs import ROOT, run_command, run_ranks
from torch_jobs import run_torch

from ringmend.torch import _future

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
def test_sync_fills_the_gpu_tensors_of_a_replacement(double, flags, tmp_path):
    flags = [*flags, "--on-failure", "continue", "--respawn", 1]
    script = ROOT / "tests/gpu/sync_job.py"
    job = run_command("ringmend", "run", "-n", 3, *flags, "--", sys.executable, script, tmp_path)
    assert job.returncode == 0
    assert job.stdout.count("passed") == 3
    assert "double:" not in job.stdout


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
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "bench"), prepend=os.pathsep)
    flags = ["--sizes=1K", "--rounds=1", "--seconds=0.001", "--collectives=all-reduce,all-gather"]
    run = run_command(sys.executable, "-m", "harness.compare", "gpu", *flags)
    assert run.returncode == 0
    assert run.stdout.count("| CUDA tensors / Plain NCCL ") == 2
    assert run.stdout.count("| CUDA tensors, daemons / Plain NCCL ") == 2


@contextlib.contextmanager
def pretended_streams():
    """Sends host tensors down the backend's CUDA path. Yields the stream that computes."""
    main, current = mock.Mock(), threading.local()

    @contextlib.contextmanager
    def using(stream):
        before, current.stream = getattr(current, "stream", main), stream
        yield
        current.stream = before

    with (
        mock.patch.object(torch.Tensor, "is_cuda", True),
        mock.patch.object(torch.Tensor, "record_stream"),
        mock.patch.object(_future, "devices_of", return_value=[]),
        mock.patch.multiple(
            torch.cuda,
            Stream=lambda device, priority: mock.Mock(),
            current_stream=lambda device: getattr(current, "stream", main),
            stream=using,
        ),
    ):
        yield main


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
