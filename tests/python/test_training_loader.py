"""The data and the snapshots of the frameworks' modules, without any framework.

scripts/test-trainers runs the frameworks themselves.
"""

import pytest
import torch
import torch.distributed as dist
from jobs import die
from support.forked_job import ForkedJob
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from ringmend.torch._trainers import TrainingLoader, current_job, elastic

EXAMPLES, BATCH, EPOCHS = 29, 2, 3  # The last batch is short, and padded.


def run(victim, is_plain=False):
    @elastic
    def train(emit):
        torch.manual_seed(0)
        data = torch.randn(EXAMPLES, 3, dtype=torch.float64)
        model = DistributedDataParallel(torch.nn.Linear(3, 1).double())
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        loader = DataLoader(data, BATCH, sampler=DistributedSampler(data))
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
            assert number == len(loader) - 1
            assert sum(1 for _ in loader) == len(loader) == 4  # A second pass is a whole one.
        return model.module.weight.flatten().tolist()

    with ForkedJob(train, 4) as job:
        job.fork_all()
        return list(job.outcomes().values())


def test_the_weights_are_those_of_torchs_own_sharding_whenever_a_rank_is_lost():
    expected = run((), is_plain=True)[0]
    assert run(()) == [expected] * 4
    for victim in ((0, 1, 2), (2, 2, 0)):
        assert run(victim) == [pytest.approx(expected, abs=1e-12)] * 3


def test_a_framework_outside_its_decorator_is_refused():
    with pytest.raises(RuntimeError, match="Trainer must be used inside a function that has"):
        current_job("Trainer")
