"""Models, optimizers and values as users write them come back from a snapshot unchanged."""

import collections
import dataclasses
import functools
import random
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from checkpoint_jobs import names_in, run_job
from jobs import die
from support.forked_job import ForkedJob
from torch import nn
from torch.ao.quantization import default_per_channel_weight_fake_quant
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch_jobs import run_torch

from ringmend.torch import elastic


class Renaming(nn.Linear):
    """Its hooks keep the keys of an earlier release of the model."""

    def __init__(self):
        super().__init__(4, 4)
        self.register_state_dict_post_hook(
            lambda _, state, at, __: self.rename(state, at, "weight", "fc.kernel")
        )
        self.register_load_state_dict_pre_hook(
            lambda _, state, at, *__: self.rename(state, at, "fc.kernel", "weight")
        )

    @staticmethod
    def rename(state, prefix, old, new):
        state[prefix + new] = state.pop(prefix + old)


class Quantizing(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.quantize = default_per_channel_weight_fake_quant()

    def forward(self, x):
        return nn.functional.linear(x, self.quantize(self.weight), self.bias)


class Remembering(nn.Linear):
    """It registers a buffer in its first pass, and that grows in every other."""

    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x):
        self.register_buffer(
            "seen", torch.cat([getattr(self, "seen", torch.empty(0)), torch.ones(1)])
        )
        return super().forward(x) / len(self.seen)


class Omitting(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 4))
        self.register_state_dict_post_hook(self.omit)

    @staticmethod
    def omit(_module, state, prefix, _metadata):
        del state[prefix + "0.weight"]


LAYERS = {"renamed": Renaming, "quantized": Quantizing, "growing": Remembering, "partial": Omitting}


def train(kind, steps, should_die=lambda step: False):
    torch.manual_seed(0)
    layers = nn.Sequential(LAYERS.get(kind, lambda: nn.Linear(4, 4))(), nn.Tanh(), nn.Linear(4, 1))
    model = DistributedDataParallel(layers, broadcast_buffers=False)
    first = layers[2].parameters() if "added" in kind else model.parameters()
    is_zero = "zero" in kind
    optimizer = (
        ZeroRedundancyOptimizer(first, torch.optim.Adam, lr=0.01)
        if is_zero
        else torch.optim.Adam(first, 0.01)
    )
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3)
    for step in steps(8, training={"model": model, "optimizer": optimizer}, scheduler=scheduler):
        if should_die(step):
            die()
        if step == 2 and "added" in kind:
            optimizer.add_param_group({"params": list(layers[0].parameters()), "lr": 0.02})
        x = torch.randn(12, 4, generator=torch.Generator().manual_seed(step))
        model.zero_grad()
        (model(x.chunk(dist.get_world_size())[dist.get_rank()]) - 1).square().mean().backward()
        optimizer.step()
        scheduler.step()
    return nn.utils.parameters_to_vector(model.parameters()).tolist()


@pytest.mark.parametrize("kind", [*LAYERS, "added group", "zero", "zero with an added group"])
def test_the_weights_after_a_kill_are_those_on_gloo(kind):
    @elastic
    def survive(job):
        return train(kind, job.steps, lambda step: (step, job.group.rank) == (5, 2))

    expected = run_torch(lambda _: train(kind, lambda stop, **_: range(stop)), backend="gloo")[0]
    assert run_job(survive, 3) == dict.fromkeys(range(2), pytest.approx(expected, abs=1e-5))


def with_a_replacement(function, size=3, victim=1):
    """`function(job, kill)` runs at one size. `kill()` ends the first process of rank `victim`."""
    is_replacement = False

    def main(_emit):
        def kill():
            if dist.get_rank() == victim and not is_replacement:
                die()
            dist.barrier()

        return elastic(function, sizes=[size])(kill)

    with ForkedJob(main, size) as job:
        job.fork_all()
        job.wait_until_ended([victim])
        is_replacement = True
        job.fork(victim)
        return job.outcomes()


def test_what_differs_between_ranks_comes_back_to_each():
    def function(job, kill):
        rank = dist.get_rank()
        torch.manual_seed(0)
        count, norm, seen = (
            torch.zeros((), dtype=torch.int64),
            nn.BatchNorm1d(1, momentum=None),
            np.zeros(1),
        )
        terms = DTensor.from_local(torch.zeros(1), init_device_mesh("cpu", (3,)), [Partial()])
        for step in job.steps(5, count=count, norm=norm, seen=seen, terms=terms):
            if step == 3:
                kill()
            for each in (count, seen, terms.to_local()):
                each += rank + 1
            norm(torch.full([2, 1], float(rank)))
        return [x.item() for x in (count, seen, terms.to_local(), norm.running_mean)]

    assert with_a_replacement(function) == {
        r: [5 * (r + 1)] * 3 + [pytest.approx(r)] for r in range(3)
    }


def test_what_training_has_frozen_or_thawed_stays_so():
    def function(job, kill):
        model = nn.Sequential(
            nn.Linear(1, 1, False).requires_grad_(False), nn.Linear(1, 1, False), nn.Dropout()
        )
        nn.init.zeros_(model[0].weight), nn.init.zeros_(model[1].weight)
        for step in job.steps(5, model=model):
            if step == 1:
                model[0].requires_grad_(True), model[1].requires_grad_(False), model[2].eval()
            if step == 3:
                kill()
        return [x.requires_grad for x in model.parameters()], [x.training for x in model]

    assert with_a_replacement(function, 2) == dict.fromkeys(
        range(2), ([True, False], [True, True, False])
    )


class Allowed:
    def __init__(self, value):
        self.value = value


def test_containers_generators_and_the_functions_own_classes_are_filled_in_place():
    def function(job, kill):
        @dataclasses.dataclass
        class Progress:
            best: object = None
            on_end: object = lambda: "the function's own"

        torch.serialization.add_safe_globals([Allowed])
        np.random.set_bit_generator(np.random.PCG64(1))
        history, generator, progress = [], torch.Generator().manual_seed(2), Progress()
        values = {
            "history": history,
            "counts": collections.defaultdict(lambda: collections.defaultdict(lambda: 5)),
        }
        for step in job.steps(5, values=values, generator=generator, progress=progress):
            if step == 3:
                kill()
            history.append((np.random.rand(), torch.rand((), generator=generator).item()))
            values["counts"][step % 2]["seen"] += 1
            if step == 1:
                progress.best, values["path"], values["allowed"] = (
                    np.float32(0.1),
                    Path("a"),
                    Allowed(3),
                )
        numpy, own = np.random.Generator(np.random.PCG64(1)), torch.Generator().manual_seed(2)
        assert history == [(numpy.random(), torch.rand((), generator=own).item()) for _ in range(5)]
        assert values["history"] is history
        assert (values["counts"][0]["seen"], values["counts"][1]["other"]) == (8, 5)
        return [repr(progress.best), progress.on_end(), values["path"], values["allowed"].value]

    expected = [repr(np.float32(0.1)), "the function's own", Path("a"), 3]
    assert with_a_replacement(function, 2) == {0: expected, 1: expected}


def test_containers_are_one_object_after_a_recovery_only_if_they_were_before():
    def function(job, kill):
        zeros, current = np.zeros(1), {"count": 0}
        values = {"sum": zeros, "latest": zeros, "history": [], "current": current}
        for step in job.steps(5, values=values):
            if step == 3:
                kill()
            values["sum"], values["latest"] = values["sum"] + step, np.full(1, float(step))
            values["history"] += [current] * (step == 0)
            current["count"] += 1
        return values["sum"].item(), values["history"]

    assert with_a_replacement(function, 2) == dict.fromkeys(range(2), (10, [{"count": 5}]))


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (threading.Lock(), "values.late is a lock, which cannot be kept as state"),
        (lambda: 0, "values.late is the callable <lambda>, which it was not before the first step"),
        (nn.Linear(1, 1), "values.late is an object with a state_dict, which it was not before"),
    ],
    ids=["lock", "function", "module"],
)
def test_what_cannot_be_kept_is_an_error_at_that_step_and_spoils_no_checkpoint(
    tmp_path, value, message
):
    @elastic(directory=tmp_path, save_every=1)
    def function(job, late):
        values = {"late": None}
        for step in job.steps(9, values=values):
            values["late"] = late if step == 4 else step
        return values

    assert message in run_job(lambda: function(value), 1, may_raise=[0])[0]
    assert names_in(tmp_path) == ["step-3", "step-4"]
    assert run_job(lambda: function(None), 1)[0] == {"late": 8}


@pytest.mark.parametrize("first_size", [1, 2])
@pytest.mark.parametrize("seeds_differ", [True, False])
def test_new_ranks_copy_only_generators_that_all_ranks_share(tmp_path, first_size, seeds_differ):
    @elastic(directory=tmp_path)
    def function(job, stop):
        seed = dist.get_rank() * seeds_differ
        for set_seed in (torch.manual_seed, random.seed, np.random.seed):
            set_seed(seed)
        own = np.random.default_rng(seed)
        steps = job.steps(stop, own=own)
        return [
            (torch.rand(()).item(), random.random(), np.random.rand(), own.random()) for _ in steps
        ]

    before = run_job(lambda: function(1), first_size)[0][0]
    draws = [each[0] for each in run_job(lambda: function(2), 3).values()]
    for earlier, by_rank in zip(before, zip(*draws, strict=True), strict=True):
        assert len(set(by_rank)) == (3 if seeds_differ else 1)
        assert earlier not in by_rank


def test_a_generator_that_was_replaced_by_another_kind_comes_back(tmp_path):
    @elastic(directory=tmp_path)
    def function(job, stop):
        values = {"noise": np.random.RandomState(0)}
        for step in job.steps(stop, values=values):
            if step == 0:
                values["noise"] = np.random.default_rng(1)
        return values["noise"].random()

    assert run_job(lambda: function(1), 1) == run_job(lambda: function(2), 1)


def test_a_parameter_that_replaced_a_tensor_of_its_shape_comes_back_as_one(tmp_path):
    @elastic(directory=tmp_path)
    def function(job, stop):
        values = {"scale": torch.zeros(2)}
        for step in job.steps(stop, values=values):
            if step == 0:
                values["scale"] = nn.Parameter(torch.ones(2))
        return type(values["scale"]), values["scale"].requires_grad, values["scale"].tolist()

    for stop in (1, 2):
        assert run_job(functools.partial(function, stop), 1)[0] == (nn.Parameter, True, [1, 1])


@pytest.mark.parametrize("hidden", [8, 6])
def test_fsdp_over_tensor_parallelism_resumes_with_any_other_sharding(tmp_path, hidden):
    @elastic(directory=tmp_path)
    def function(job, stop):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(3, hidden), nn.Tanh(), nn.Linear(hidden, 5)).double()
        if dist.get_world_size() == 4:
            mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
            parallelize_module(
                model, mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()}
            )
            fully_shard(model, mesh=mesh["data"])
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        for _ in job.steps(stop, model=model, optimizer=optimizer):
            optimizer.zero_grad()
            model(torch.ones(1, 3).double()).square().sum().backward()
            optimizer.step()
        return model(torch.ones(1, 3).double()).flatten().tolist()

    for stop, size in ((2, 4), (4, 1), (6, 4)):
        resumed = run_job(lambda: function(stop), size)[0]  # noqa: B023
    unbroken = elastic(function.__wrapped__)
    assert resumed == pytest.approx(run_job(lambda: unbroken(6), 1)[0], abs=1e-9)
