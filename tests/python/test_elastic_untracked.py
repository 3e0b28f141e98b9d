"""Training that no snapshot holds is an error, and optimizers with no lasting effect are not."""

import copy

import pytest
import torch
from checkpoint_jobs import run_job
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ringmend.torch import elastic


class Fitted:
    def __init__(self, model=None):
        self.model = model or nn.Linear(2, 1)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1)

    def update(self, times=1):
        for _ in range(times):
            self.optimizer.zero_grad()
            (self.model(torch.randn(2)) - 1).square().backward()
            self.optimizer.step()


class Owner(Fitted):
    def state_dict(self):
        return copy.deepcopy(self.model.state_dict())

    def load_state_dict(self, state):
        self.model.load_state_dict(state)


def outcome(in_each_step, other=Fitted, is_registered=False):
    @elastic
    def train(job):
        main, second = Fitted(), other()
        second.update(5)
        state = {"second": second} if is_registered else {}
        for step in job.steps(8, model=main.model, optimizer=main.optimizer, **state):
            main.update()
            in_each_step(main, second, step)
        second.update(5)
        return job.step

    return run_job(train, 1, [0])[0]


def test_an_optimizer_outside_the_state_is_an_error_in_the_first_steps():
    def update(_main, second, step):
        assert step < 3
        second.update()

    assert outcome(update).startswith("RuntimeError: SGD updates the same parameters in every step")


def inner_loop(main, second, _step):
    second.model.load_state_dict(main.model.state_dict())
    second.update(4)


def probe(main, second, _step):
    main.model.eval()
    second.update(4)
    main.model.train()


@pytest.mark.parametrize(
    "in_each_step",
    [
        inner_loop,
        lambda main, *_: Fitted(copy.deepcopy(main.model)).update(4),
        probe,
        lambda _main, second, step: second.update(4 * (step % 2)),
    ],
    ids=["inner loop", "inner loop on a copy", "probe", "probe now and then"],
)
def test_these_are_no_error(in_each_step):
    assert outcome(in_each_step) == 8


def test_an_optimizer_inside_a_registered_object_is_no_error():
    assert outcome(lambda _main, second, _step: second.update(), Owner, is_registered=True) == 8


@pytest.mark.parametrize("is_distributed", [True, False])
def test_a_function_that_trains_without_job_steps_is_an_error(is_distributed):
    @elastic
    def train(_job):
        Fitted(DistributedDataParallel(nn.Linear(2, 1)) if is_distributed else None).update(3)
        assert not is_distributed

    assert "SGD keeps updating a model of which" in run_job(train, 1, [0])[0]
