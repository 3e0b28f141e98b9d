"""The data and the snapshots of the frameworks' modules, without any framework.

scripts/test-trainers runs the frameworks themselves.
"""

import os

import pytest
import torch
import torch.distributed as dist
from jobs import die
from support.forked_job import ForkedJob
from support.processes import JobError
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from ringmend.torch._trainers import TrainingLoader, current_job, elastic

EXAMPLES, BATCH, EPOCHS = 29, 2, 3  # The last batch is short, and padded.


def run(victim, is_plain=False, size=4, batch_size=BATCH, stop_at=None, **options):
    @elastic(**options)
    def train(emit):
        torch.manual_seed(0)
        data = torch.randn(EXAMPLES, 3, dtype=torch.float64)
        model = DistributedDataParallel(torch.nn.Linear(3, 1).double())
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        loader = DataLoader(data, batch_size, sampler=DistributedSampler(data))
        epochs = range(EPOCHS)
        if not is_plain:
            loader = TrainingLoader(current_job("the test"), loader, loader.batch_sampler)
            epochs = loader.epochs(EPOCHS, 0, {"model": model, "optimizer": optimizer})
        for epoch in epochs:
            loader.sampler.set_epoch(epoch)
            for number, batch in enumerate(loader, getattr(loader, "first_batch", 0)):
                if (dist.get_world_size(), dist.get_rank(), epoch, number) == (4, *victim):
                    die()
                (model(batch).sin().mean() * getattr(loader, "weight", 1)).backward()
                optimizer.step()
                optimizer.zero_grad()
                if (epoch, number) == stop_at:
                    return None
            assert number == len(loader) - 1
            assert sum(1 for _ in loader) == len(loader) == 4  # A second pass is a whole one.
        return model.module.weight.flatten().tolist()

    with ForkedJob(train, size) as job:
        job.fork_all()
        return list(job.outcomes().values())


def test_the_weights_are_those_of_torchs_own_sharding_whenever_a_rank_is_lost():
    expected = run((), is_plain=True)[0]
    assert run(()) == [expected] * 4
    for victim in ((0, 1, 2), (2, 2, 0)):
        assert run(victim) == [pytest.approx(expected, abs=1e-12)] * 3


def test_a_new_job_of_another_size_resumes_with_the_same_global_batches(tmp_path):
    expected = pytest.approx(run((), is_plain=True)[0], abs=1e-12)
    run((), stop_at=(1, 1), directory=tmp_path)
    assert os.listdir(tmp_path) == ["step-6"]
    with pytest.raises(JobError, match="the global batch is 12 now, but 8 in the checkpoint"):
        run((), size=1, batch_size=3, directory=tmp_path)
    for size in (3, 2):  # The second finds the training finished.
        assert run((), size=size, directory=tmp_path) == [expected] * size


def test_a_framework_outside_its_decorator_is_refused():
    with pytest.raises(RuntimeError, match="Trainer must be used inside a function that has"):
        current_job("Trainer")
