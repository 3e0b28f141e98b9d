"""What a replacement receives besides the model, and from whom."""

import collections
import copy
import dataclasses
import io
import os
import random
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from jobs import PATIENCE, die, job_environments, processes, run_processes, with_a_replacement
from replica_jobs import ShufflingLoader, batch_of, flat, loss_of, network

import ringmend
import ringmend.torch
from ringmend.torch._replica import handoff
from ringmend.torch._state.packing import Packed


@dataclasses.dataclass
class Best:
    loss: float = float("inf")


def test_a_tree_keeps_its_types():
    tree = {
        None: [b"\n\0", bytearray(2), 1j, float("-inf"), torch.float16, Path("a b")],
        (1, "é"): [{2}, frozenset("a"), collections.deque([1, (2,)], 3), SimpleNamespace(a=[])],
        "numpy": [np.arange(6, dtype="u2").reshape(2, 3).T, np.float32(0.1), np.zeros((0, 2))],
        "torch": [torch.eye(2).to_sparse(), torch.tensor(True), torch.ones(0, 3)],
        "record": Best(0.5),
    }
    assert repr(Packed.from_bytes(Packed.of(tree).to_bytes()).decode({})) == repr(tree)


def test_a_replacement_keeps_its_own_version_of_what_cannot_be_sent():
    sent, own = Packed.of({"log": io.StringIO(), "step": 3}).to_bytes(), {"log": io.StringIO()}
    expected = {"log": own["log"], "step": 3}
    assert Packed.from_bytes(sent).decode(own) is own
    assert own == expected
    with pytest.raises(ringmend.MismatchError, match=r"has a StringIO at state\.log, which this"):
        Packed.from_bytes(sent).decode({})


def test_arguments_in_the_wrong_place_are_named():
    model = network()
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, not a SGD"):
        ringmend.torch.Replica(optimizer, model)
    with pytest.raises(TypeError, match="optimizer must be an optimizer, not a dict"):
        ringmend.torch.Replica(model, {}, optimizer)


class Counting(torch.nn.Linear):
    calls = 0

    def get_extra_state(self):
        return self.calls

    def set_extra_state(self, calls):
        self.calls = calls


def test_a_replacement_gets_extra_state_tensors_and_a_copy_that_was_once_the_weights():
    def main(is_replacement):
        model, total = Counting(2, 2), torch.zeros(())
        kept = {"best": model.state_dict(), "seen": collections.defaultdict(lambda: 0)}
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        replica = ringmend.torch.Replica(model, optimizer, total, kept)
        for step in replica.steps(PATIENCE * 100):
            if step == 1:
                kept["best"] = copy.deepcopy(model.state_dict())
            if (replica.group.rank, step, is_replacement) == (0, 3, False):
                die()
            if step > 3 and replica.group.size == 3:
                break
            model(torch.ones(2)).sum().backward()
            optimizer.step()
            model.calls, kept["seen"][step % 2] = model.calls + 1, kept["seen"][step % 2] + 1
            total += 1
            time.sleep(0.01)
        replica.group.close()
        assert model.calls == total == sum(kept["seen"].values()) == step
        assert kept["seen"]["other"] == 0
        return model.weight.tolist(), kept["best"]["weight"].tolist()

    one, two, new = with_a_replacement(main)
    assert one == two == new
    assert new[0] != new[1]


@pytest.mark.parametrize(
    ("value", "remedy"),
    [(0.5, "in a dict"), (torch.utils.data.DataLoader([1]), "StatefulDataLoader")],
)
def test_what_has_no_state_is_refused(value, remedy):
    model = network()
    with pytest.raises(TypeError, match=f"has no state_dict and load_state_dict: .*{remedy}"):
        ringmend.torch.Replica(model, torch.optim.SGD(model.parameters()), value)


def test_a_replacement_goes_on_where_the_lost_rank_stopped():
    """Python's generator is in lockstep on all ranks, and the others are seeded by rank."""

    def seed(rank):
        torch.manual_seed(rank)
        np.random.seed(rank)
        random.seed(5)
        return ShufflingLoader(2, seed=rank), np.random.default_rng(rank)

    def draw(batches, generator):
        return next(batches).tolist(), generator.random(), torch.rand(1).item(), np.random.rand()

    def main(is_replacement):
        rank, model = int(os.environ["RINGMEND_RANK"]), network(0)
        own_loader, generator = seed(rank)
        loader, best, losses = ShufflingLoader(2), Best(), []
        replica = ringmend.torch.Replica(
            model,
            torch.optim.SGD(model.parameters()),
            *(loader, best, {"losses": losses}),
            per_rank=[own_loader, generator],
        )
        assert replica.is_replacement == is_replacement
        batches, own_batches = replica.batches(loader), replica.batches(own_loader)
        draws, savers, whole = [], [], 0
        for step in replica.steps(PATIENCE * 100):
            draws.append(draw(own_batches, generator))
            if (rank, step, is_replacement) == (0, 7, False):
                die()
            losses.append(next(batches).sum().item() + random.random())
            best.loss = min(losses)
            loss_of(model, batch_of(step, rank)).backward()
            savers.append(replica.should_save)
            whole += step > 7 and replica.group.size == 3
            if whole == 3:
                break
            time.sleep(0.01 if replica.group.size < 3 else 0)
        replica.group.close()
        assert len(losses) == step + 1
        return draws, savers, (losses, best)

    one, two, new = with_a_replacement(main)
    assert one[2] == two[2] == new[2]
    own_loader, generator = seed(0)
    batches = (batch for _ in range(2) for batch in own_loader)
    assert new[0] == [draw(batches, generator) for _ in range(10)][7:]
    assert new[1] == [True] * 3
    assert one[1] == [False] * 7 + [True] * (len(one[1]) - 10) + [False] * 3
    assert not any(two[1])


@pytest.mark.parametrize("dying_donor", [None, 1, 3])
def test_a_newcomer_fetches_from_several_donors_and_survives_the_loss_of_one(
    monkeypatch, dying_donor
):
    monkeypatch.setattr(handoff, "_MESSAGE_BYTES", 500)
    lost = processes.Event()

    def main(number):
        if number == 4:
            assert lost.wait(PATIENCE)
        model = network(0)
        optimizer = torch.optim.Adam(model.parameters())
        replica = ringmend.torch.Replica(model, optimizer)
        group, sent, send = replica.group, [], replica.group.send

        def counting_send(views, *args, **options):
            if sent and number == dying_donor:
                die()
            sent.append(sum(view.nbytes for view in views))
            return send(views, *args, **options)

        group.send = counting_send
        for step in replica.steps(PATIENCE * 100):
            if (number, step) == (0, 1):
                die()
            if step > 1 and 0 in group.members:
                break
            loss_of(model, batch_of(step, number)).backward()
            optimizer.step()
            if step > 0:
                lost.set()
                time.sleep(0.01)
        group.close()
        moments = [state["exp_avg"] for state in optimizer.state.values()]
        return flat([*model.parameters(), *moments]).tobytes(), sum(sent)

    with job_environments(4, on_failure="continue") as environments:
        results = run_processes(main, [*environments, environments[0]], killed=[0, dying_donor])
    states, sent = zip(*filter(None, results), strict=True)
    assert len(set(states)) == 1
    assert min(sent[:-1]) > len(states[0]) / 2
