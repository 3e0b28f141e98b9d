"""Replica while the script changes what it trains, and replacements that arrive afterwards."""

import os
import time

import numpy as np
import pytest
import torch
from jobs import PATIENCE, die, processes, run_ranks, with_a_replacement
from torch import nn

import ringmend
import ringmend.torch


class Net(nn.Module):
    def __init__(self, width=5):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Linear(3, width)
        self.head = nn.Linear(width, 2)
        self.scales = nn.ParameterList()

    def forward(self, x):
        y = self.head(self.body(x).tanh())
        for scale in self.scales:
            y = y * scale
        return y


def loss_of(model, step, rank):
    batch = torch.randn(4, 3, generator=torch.manual_seed(step * 10 + rank))
    return (model(batch) - 1).square().mean()


def flat(*tensors):
    return np.concatenate([tensor.detach().numpy().ravel() for tensor in tensors])


def assert_identical(first, *others):
    for other in others:
        np.testing.assert_array_equal(first, other)


def test_freezing_and_unfreezing_train_as_one_process_would():
    def train(model, optimizer, steps, ranks):
        for step in steps:
            model.body.requires_grad_(step >= 2)
            model.head.requires_grad_(step not in (2, 4))
            if step == 2:
                optimizer.add_param_group({"params": model.body.parameters(), "lr": 0.05})
            optimizer.zero_grad()
            (sum(loss_of(model, step, rank) for rank in ranks) / len(ranks)).backward()
            optimizer.step()
        return flat(*model.parameters())

    def build():
        model = Net()
        model.body.requires_grad_(False)
        return model, torch.optim.SGD(model.head.parameters(), 0.1, momentum=0.9)

    def main(group):
        model, optimizer = build()
        replica = ringmend.torch.Replica(model, optimizer, group=group)
        return train(model, optimizer, replica.steps(6), [group.rank])

    weights = run_ranks(main, size=2)
    assert_identical(*weights)
    np.testing.assert_allclose(weights[0], train(*build(), range(6), [0, 1]), atol=1e-6)


def test_weights_stay_identical_however_the_gradients_come_about():
    def main(group):
        model, outside = Net(), nn.Parameter(torch.full([1], 1.0 + group.rank))
        optimizer = torch.optim.Adam([*model.parameters(), outside], lr=0.1)
        history = []
        for step in ringmend.torch.Replica(model, optimizer, group=group).steps(6):
            optimizer.zero_grad()
            if step == 1:  # Each rank trains another layer.
                model.body.requires_grad_(group.rank == 0)
                model.head.requires_grad_(group.rank == 1)
            if step == 2:  # Backward reaches only a new layer, which differs between ranks.
                torch.manual_seed(group.rank)
                model.requires_grad_(False).head = nn.Linear(5, 3)
                optimizer.add_param_group({"params": model.head.parameters()})
            loss = loss_of(model, step, group.rank) * (outside if step == 0 else 1)
            if step == 4:
                model.head.bias.grad = torch.autograd.grad(loss, model.head.bias)[0]
            elif step != 5 or group.rank == 0:
                loss.backward()
            optimizer.step()
            history += [x.detach().clone() for x in (*model.parameters(), outside)]
        return flat(*history)

    assert_identical(*run_ranks(main, size=2))


def test_an_optimizer_that_a_replacement_could_not_get_is_named():
    def main(group):
        model = Net()
        with pytest.raises(TypeError, match="LBFGS needs a closure"):
            ringmend.torch.Replica(model, torch.optim.LBFGS(model.parameters()), group=group)
        replica = ringmend.torch.Replica(model, torch.optim.SGD(model.parameters()), group=group)
        with pytest.warns(RuntimeWarning, match="Adam was not given to Replica") as caught:
            for step in replica.steps(2):
                loss_of(model, step, 0).backward()
                torch.optim.Adam(model.parameters()).step()
        return len(caught)

    assert run_ranks(main, size=1, on_failure="continue") == [1]


def two_buckets(group):
    model = nn.Sequential(nn.Linear(4, 1100), nn.Linear(1100, 1000))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    return model, optimizer, ringmend.torch.Replica(model, optimizer, group=group)


def loss_that_fails_between_the_buckets(model, rank, fails):
    def fail(_gradient):
        if fails:
            raise KeyError("injected")

    hidden = model[0](torch.ones(4))
    hidden.register_hook(fail)
    return model[1](hidden).sum() * (rank + 1)


def test_backward_raises_only_once_its_buckets_are_done():
    began = processes.Event()

    def main(group):
        model, optimizer, replica = two_buckets(group)

        def delay(_gradient):
            began.wait(PATIENCE)
            time.sleep(0.2)

        for step in replica.steps(3):
            optimizer.zero_grad()
            if step == 0:
                hook = model[1].weight.register_hook(delay if group.rank else lambda _: began.set())
            fails = step == 0 or (step, group.rank) == (1, 0)
            loss = loss_that_fails_between_the_buckets(model, group.rank, fails)
            if fails:
                with pytest.raises(KeyError, match="injected"):
                    loss.backward()
                assert model[1].bias.grad[0] == 1.5
                hook.remove()
            elif step == 1:
                with pytest.raises(ringmend.Error, match=r"backward\(\) raised on rank 0"):
                    loss.backward()
            else:
                loss.backward()
                optimizer.step()
        return flat(*model.parameters())

    assert_identical(*run_ranks(main, size=2))


def test_the_others_finish_their_step_if_the_rank_whose_backward_raised_exits():
    def main(group):
        model, _, replica = two_buckets(group)
        for _ in replica.steps(1):
            try:
                loss_that_fails_between_the_buckets(model, group.rank, group.rank == 1).backward()
            except KeyError:
                return None
        return group.members

    assert run_ranks(main, size=2, on_failure="continue") == [[0], None]


def train_until_replaced(replica, is_replacement, advance):
    """Rank 0 dies at step 4, and the loop ends three steps after it has been replaced."""
    group, whole = replica.group, 0
    for step in replica.steps(PATIENCE * 100):
        if (group.rank, step, is_replacement) == (0, 4, False):
            die()
        advance(step, group.rank)
        time.sleep(0.01 if group.size < 3 else 0)
        whole += step > 4 and group.size == 3
        if whole == 3:
            return group.close()
    raise AssertionError("no replacement came")


class Notes:
    """State that grows, and that has a value which cannot be sent."""

    def __init__(self):
        self.seen = {}
        self.function = abs

    def state_dict(self):
        return vars(self).copy()

    def load_state_dict(self, state):
        vars(self).update(state)


def test_a_replacement_gets_every_change_and_the_state_that_appeared_later():
    def main(is_replacement):
        model, notes, other = Net(), Notes(), nn.Linear(1, 1)
        model.body.requires_grad_(False)
        optimizer = torch.optim.AdamW(model.head.parameters(), lr=0.01)
        second = torch.optim.Adam(other.parameters(), lr=0.01)

        def advance(step, rank):
            if step == 1:
                model.body.requires_grad_(True)
                optimizer.add_param_group({"params": model.body.parameters(), "betas": (0.5, 0.6)})
            if step == 2:
                torch.manual_seed(rank)
                model.head = nn.Linear(5, 7).eval()
                model.scales.append(torch.rand(1))
                optimizer.add_param_group({"params": [*model.head.parameters(), *model.scales]})
            if step == 3:  # Its zero gradient stays, so weight decay goes on.
                model.body.bias.requires_grad_(False)
            if step < 3:
                notes.seen[step] = ("text", torch.full([step], 1.0, dtype=torch.bfloat16), 2**70)
            for each in (optimizer, second):
                each.zero_grad(set_to_none=False)
            other(loss_of(model, step, rank)[None]).backward()
            for each in (optimizer, second):
                each.step()

        replica = ringmend.torch.Replica(model, optimizer, second, notes)
        train_until_replaced(replica, is_replacement, advance)
        trained = [parameter.requires_grad for parameter in model.parameters()]
        details = repr((vars(notes), trained, model.head.training, optimizer.state_dict()))
        return flat(*model.parameters(), *other.parameters()), details

    weights, details = zip(*with_a_replacement(main), strict=True)
    assert_identical(*weights)
    assert len(set(details)) == 1


def test_a_replacement_goes_on_with_another_donor_when_the_first_is_lost():
    class DiesWhenAskedAgain(Notes):
        def state_dict(self):
            if os.environ["RINGMEND_RANK"] == "1" and self.seen:
                die()
            return super().state_dict()

    def main(is_replacement):
        model, notes = Net(), DiesWhenAskedAgain()
        optimizer = torch.optim.Adam(model.parameters())
        replica = ringmend.torch.Replica(model, optimizer, notes)
        for step in replica.steps(PATIENCE * 100):
            notes.seen[0] = step
            if (replica.group.rank, step, is_replacement) == (0, 1, False):
                die()
            loss_of(model, step, replica.group.rank).backward()
            optimizer.step()
            if replica.group.members == [0, 2]:
                break
            time.sleep(0.01)
        replica.group.close()
        return flat(*model.parameters())

    _, survivor, replacement = with_a_replacement(main, killed=[0, 1])
    assert_identical(survivor, replacement)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Net(6), "'body.weight' is float32[6,3] on this replacement, but float32[5,3]"),
        (lambda: nn.Sequential(Net()), "module '' is Sequential on this replacement, but Net"),
    ],
    ids=["shape", "module"],
)
def test_a_replacement_with_another_model_names_the_difference(build, message):
    refused = processes.Event()

    def main(is_replacement):
        model = build() if is_replacement else Net()
        replica = ringmend.torch.Replica(model, torch.optim.SGD(model.parameters()))
        if is_replacement:
            with pytest.raises(ringmend.MismatchError) as caught:
                next(replica.steps(1))
            refused.set()
            return str(caught.value)
        for _ in replica.steps(PATIENCE * 100):
            if replica.group.rank == 0:
                die()
            done = torch.tensor([refused.wait(0.01)])
            replica.group.all_reduce(done)
            if done:
                break
        members = replica.group.members
        replica.group.close()
        return members

    assert with_a_replacement(main) == [[1, 2], [1, 2], f"{message} in the job"]
