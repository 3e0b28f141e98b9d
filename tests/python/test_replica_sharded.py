"""Replica with failure domains, and with a model that is sharded within one."""

import time

import numpy as np
import pytest
import torch
import torch.distributed as dist
from jobs import PATIENCE, die, job_environments, processes, run_processes, run_ranks
from replica_jobs import batch_of, flat, loss_of, mean_gradient, network
from torch.distributed.fsdp import fully_shard
from torch_jobs import UNSORTED

import ringmend
import ringmend.torch


def shard(model, mesh):
    for module in (model[0], model[3], model):
        fully_shard(module, mesh=mesh)


@pytest.mark.parametrize("sharded", [True, False], ids=["sharded", "whole"])
def test_the_partner_of_a_lost_rank_is_refilled_in_its_own_process(sharded):
    """Without shares, the step goes on with the batches of the other domain."""
    lost = processes.Event()

    def main(number):
        if number == 4:
            assert lost.wait(PATIENCE)
        group, model = ringmend.init(), network(0)
        if sharded:
            shard(model, ringmend.torch.domain_mesh(group=group))
            pair = dist.new_group([1, 0], **UNSORTED)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        history = []
        replica = ringmend.torch.Replica(model, optimizer, history, group=group)
        for step in replica.steps(PATIENCE * 100):
            if (number, step) == (3, 2):
                die()
            optimizer.zero_grad()
            loss_of(model, batch_of(step, group.rank)).backward()
            optimizer.step()
            history.append(group.members)
            assert replica.should_save == (number < (2 if sharded else 1))
            if (number, step, sharded) == (2, 2, True):
                with pytest.raises(ringmend.PeerLostError):
                    model[0].weight.full_tensor()
            if group.size == 2:
                lost.set()
                time.sleep(0.01)
            elif step > 2:
                break
        assert replica.is_replacement == (number == 4)
        if sharded:
            position = torch.tensor([dist.get_rank()])
            dist.broadcast(position, group=pair, group_src=0)
            assert position == (1 if UNSORTED else 0)
        weights = flat(model.parameters())
        group.barrier()
        group.close()
        return weights, history

    with job_environments(4, on_failure="continue", domain_size="2") as environments:
        results = run_processes(main, [*environments, environments[3]], killed=[3])
    alone, history = network(0), results[0][1]
    assert history[2] == [0, 1]
    optimizer = torch.optim.Adam(alone.parameters(), lr=0.01)
    for step, members in enumerate(history):
        optimizer.zero_grad()
        (sum(loss_of(alone, batch_of(step, rank)) for rank in members) / len(members)).backward()
        optimizer.step()
    for weights, _ in filter(None, results):
        np.testing.assert_allclose(weights, flat(alone.parameters()), rtol=0, atol=1e-9)


def test_misuse_of_a_domain_is_named():
    def main(group):
        model, mesh = network(0), ringmend.torch.domain_mesh(group=group)
        with pytest.raises(RuntimeError, match="call it once, and without init_process_group"):
            ringmend.torch.domain_mesh(group=group)
        with pytest.raises(ringmend.Error, match=r"only once Replica\.steps has begun"):
            dist.barrier()
        with pytest.raises(ValueError, match=r"'0\.weight' is trained but not sharded"):
            ringmend.torch.Replica(model, torch.optim.SGD(model.parameters()))
        shard(model, mesh)
        replica = ringmend.torch.Replica(model, torch.optim.SGD(model.parameters()))
        for step in replica.steps(1):
            with pytest.raises(ValueError, match="a multiple of domain-size, 2, but is 3"):
                replica.shares(3)
            for share in replica.shares(4):
                loss_of(model, batch_of(step, share)).backward()
        gradient = flat(parameter.grad for parameter in model.parameters())
        np.testing.assert_allclose(gradient, mean_gradient(0, range(4)), atol=1e-14)
        group.barrier()

    run_ranks(main, size=2, on_failure="continue", domain_size="2")
