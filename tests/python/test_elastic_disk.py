"""An elastic job's recovery points on disk.

tests/recovery_points has one for each version of the format, which every later release must read.
As a program, this file writes one into the folder that it is given.
"""

import os
import resource
import shutil
import signal
import sys
import warnings

import conftest  # noqa: F401  Prepares the process when this file is run as a program.
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from jobs import ROOT, die
from support.elastic_faults import Program, final_difference, wait_for_steps
from support.forked_job import ForkedJob, in_child
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from ringmend.torch import elastic
from ringmend.torch._elastic.checkpoint import disk as _disk

STORED = ROOT / "tests" / "recovery_points"


def build(shard):
    model = nn.Linear(2, 3, dtype=torch.float64)
    nn.init.zeros_(model.bias)
    model.weight.data = torch.arange(6.0, dtype=torch.float64).view(3, 2)
    if shard:
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def train_step(model, optimizer, scheduler):
    """Every gradient is 1, so the steps subtract 1, 0.75, 0.4375 and 0.234375."""
    optimizer.zero_grad()
    model(torch.ones(2, dtype=torch.float64)).sum().backward()
    optimizer.step()
    scheduler.step()


def run(directory, stop, size, before_step=lambda job, step: None, may_raise=(), **options):
    """For each rank: the steps that it ran, the model's first weight and the warnings."""

    @elastic
    def train(job):
        torch.manual_seed(7)
        state, steps = build(shard=True), []
        with warnings.catch_warnings(record=True) as caught:
            for step in job.steps(stop, directory=directory, **options, **state):
                before_step(job, step)
                train_step(**state)
                steps.append(step)
        weight = state["model"].weight.full_tensor()[0, 0].item()
        return steps, weight, [str(x.message) for x in caught if x.category is RuntimeWarning]

    with ForkedJob(lambda _: train(), size) as job:
        job.fork_all()
        return job.outcomes(may_raise)


def load_with_torch(path):
    """One more step from `path`, without Ringmend. Returns the saved step and the first weight."""
    state = build(shard=False)
    model, optimizer, scheduler = state.values()
    weights, moments = get_state_dict(model, optimizer)
    saved = {"model": weights, "optimizer": moments, "scheduler": scheduler, "step": None}
    dcp.load(saved, checkpoint_id=path, no_dist=True)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=saved["optimizer"])
    assert scheduler.last_epoch == saved["step"]
    train_step(**state)
    return saved["step"], model.weight[0, 0].item()


def test_a_new_job_resumes_at_another_size_and_torch_reads_the_same_point(tmp_path):
    assert run(tmp_path, 3, size=2, save_every=1)[0] == ([0, 1, 2], -2.1875, [])
    assert sorted(os.listdir(tmp_path)) == ["step-2", "step-3"]
    assert in_child(lambda: load_with_torch(tmp_path / "step-3")) == (3, -2.421875)
    assert run(tmp_path, 4, size=3)[0] == ([3], -2.421875, [])


@pytest.mark.parametrize("stored", sorted(STORED.iterdir()), ids=lambda path: path.name)
def test_the_points_of_earlier_releases_are_read(stored, tmp_path):
    shutil.copytree(stored, tmp_path, dirs_exist_ok=True)
    assert in_child(lambda: load_with_torch(tmp_path / "step-2")) == (2, -2.1875)
    assert run(tmp_path, 3, size=1)[0] == ([2], -2.1875, [])


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("ringmend.json", lambda x: x.replace(b'"version": 1', b'"version": 9'), "has format 9"),
        ("__1_0.distcp", lambda x: x[:100], "cannot read the recovery point"),
    ],
)
def test_an_unreadable_point_is_an_error(tmp_path, file, damage, message):
    shutil.copytree(STORED / "format-1", tmp_path, dirs_exist_ok=True)
    path = tmp_path / "step-2" / file
    path.write_bytes(damage(path.read_bytes()))
    error = run(tmp_path, 3, size=1, may_raise=[0])[0].strip().splitlines()[-1]
    assert message in error
    assert str(path.parent) in error


def test_a_write_that_fails_leaves_the_previous_point_and_training_goes_on(tmp_path):
    shutil.copytree(STORED / "format-1", tmp_path, dirs_exist_ok=True)

    def fill_disk(job, step):
        if dist.get_rank() == 1:  # As on a full disk, a write fails partway.
            resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    steps, weight, messages = run(tmp_path, 3, 2, fill_disk)[0]
    assert (steps, weight) == ([2], -2.1875)
    assert messages == [f"step 3 was not saved in {tmp_path}: rank 1: [Errno 27] File too large"]
    assert os.listdir(tmp_path) == ["step-2"]


def test_a_kill_in_mid_write_leaves_the_previous_point(tmp_path):
    shutil.copytree(STORED / "format-1", tmp_path, dirs_exist_ok=True)

    def die_before_the_last_file(job, step):
        _disk._write_torch_metadata = lambda *_: die()

    assert run(tmp_path, 3, 1, die_before_the_last_file) == {}
    assert len(os.listdir(tmp_path)) == 2
    assert run(tmp_path, 4, size=1)[0] == ([2, 3], -2.421875, [])
    assert sorted(os.listdir(tmp_path)) == ["step-2", "step-4"]


def test_a_job_that_loses_both_copies_goes_on_from_the_disk(tmp_path):
    program = Program("fsdp", directory=tmp_path, save_every=3)
    with ForkedJob(program, 4) as job:
        job.fork_all()
        job.wait_for(lambda _: (tmp_path / "step-3").exists())
        for rank in (2, 3):  # So that neither outlives the other.
            os.kill(job.pids[rank], signal.SIGSTOP)
        job.kill(2, 3)
        resumed = job.wait_for(lambda event: event.name == "step" and event.value[1] == 2)
        final_difference(job, program)
    assert resumed.value[0] in range(3, 10**6, 3)


def test_notice_to_the_whole_job_saves_its_step(tmp_path):
    program = Program("ddp", directory=tmp_path, every=1000)
    with ForkedJob(program, 2) as job:
        job.fork_all()
        wait_for_steps(job, 2)
        for pid in job.pids.values():
            os.kill(pid, signal.SIGTERM)
        assert all(text.endswith("SystemExit: 143\n") for text in job.outcomes([0, 1]).values())
    assert os.listdir(tmp_path) == [f"step-{max(job.values('step'))[0] + 1}"]


if __name__ == "__main__":
    run(sys.argv[1], 2, size=2)
