"""Every form of every call in a domain: before `steps`, during it, and on a suspended rank.

Each form is a function of this rank's position in a domain of 2. It waits for its call, and returns
what the call wrote. The ranks' inputs are 1 and 2.
"""

import functools
import re

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from jobs import PATIENCE, die, job_environments, processes, run_processes
from replica_jobs import batch_of, network
from torch.distributed.fsdp import fully_shard
from torch_jobs import all_gather_single, monitored_barrier, reduce_scatter_single

import ringmend
import ringmend.torch
from ringmend.torch._replica.domain import current_domain

AVG = dist.ReduceOp.AVG
# What a form does on a suspended rank.
ZEROS, ZEROS_IN_A_PASS, RAISES = "zeros", "zeros in a pass", "raises"
# By name: the function, its behaviour on a suspended rank, and its usual result at position 0.
FORMS = {}


def own(me, size=1, dtype=torch.float32):
    return torch.full([size], me + 1, dtype=dtype)


def stale(size=1):
    """An output whose old values differ from both zeros and any result."""
    return torch.full([size], 9.0)


def form(when_suspended, expected):
    def register(function):
        FORMS[function.__name__] = (function, when_suspended, expected)

    return register


def in_three_forms(when_suspended, expected):
    """For a function that returns a call's output, and a function of `async_op` that starts it."""

    def run(prepare, how, me):
        output, start = prepare(me)
        work = start(async_op=how != "blocking")
        if how != "blocking":
            (work.get_future() if how == "future" else work).wait()
        return output.to_dense().tolist()

    def register(prepare):
        for how in ("blocking", "async", "future"):
            function = functools.partial(run, prepare, how)
            FORMS[f"{prepare.__name__}, {how}"] = (function, when_suspended, expected)

    return register


def in_place(call, x, *arguments):
    return x, functools.partial(call, x, *arguments)


@in_three_forms(ZEROS, [3])
def all_reduce(me):
    return in_place(dist.all_reduce, own(me))


@in_three_forms(ZEROS, [1.5])
def all_reduce_avg(me):
    return in_place(dist.all_reduce, own(me), AVG)


@in_three_forms(ZEROS, [1])
def all_reduce_integer_avg(me):
    return in_place(dist.all_reduce, own(me, dtype=torch.int64), AVG)


@in_three_forms(ZEROS, [6])
def all_reduce_premul_sum(me):
    return in_place(dist.all_reduce, own(me), dist._make_nccl_premul_sum(2.0))


@in_three_forms(ZEROS, [3])
def all_reduce_sparse(me):
    return in_place(dist.all_reduce, own(me).to_sparse())


@in_three_forms(ZEROS, [3])
def reduce(me):
    return in_place(dist.reduce, own(me), 0)


@in_three_forms(ZEROS, [3])
def reduce_scatter(me):
    return in_place(dist.reduce_scatter, stale(), [own(me), own(me)])


@in_three_forms(ZEROS, [3])
def reduce_scatter_of_one_tensor(me):
    return in_place(reduce_scatter_single, stale(), own(me, 2))


@in_three_forms(ZEROS, [])
def barrier(me):
    return stale(0), dist.barrier


@in_three_forms(ZEROS_IN_A_PASS, [1, 2])
def all_gather(me):
    out = stale(2)
    return out, functools.partial(dist.all_gather, list(out.split(1)), own(me))


@in_three_forms(ZEROS_IN_A_PASS, [1, 2])
def all_gather_into_one_tensor(me):
    return in_place(all_gather_single, stale(2), own(me))


@in_three_forms(ZEROS_IN_A_PASS, [1, 2])
def all_to_all(me):
    out = stale(2)
    return out, functools.partial(dist.all_to_all, list(out.split(1)), [own(me), own(me)])


@in_three_forms(ZEROS_IN_A_PASS, [1, 2])
def all_to_all_of_one_tensor(me):
    return in_place(dist.all_to_all_single, stale(2), own(me, 2))


@in_three_forms(RAISES, [2])
def broadcast(me):
    return in_place(dist.broadcast, own(me), 1)


@in_three_forms(RAISES, [1, 2])
def gather(me):
    out = stale(2)
    return out, functools.partial(dist.gather, own(me), None if me else list(out.split(1)), 0)


@in_three_forms(RAISES, [2])
def scatter(me):
    return in_place(dist.scatter, stale(), [own(me), own(me)] if me else None, 1)


def coalesced(call, outputs, *arguments, device=None):
    with dist._coalescing_manager(device=device, async_ops=True) as pending:
        for output in outputs:
            call(output, *arguments)
    pending.wait()
    return torch.cat(outputs).tolist()


@form(ZEROS, [3, 3])
def coalesced_all_reduce(me):
    return coalesced(dist.all_reduce, [own(me), own(me)])


@form(ZEROS, [3, 3])
def coalesced_all_reduce_on_a_device(me):
    return coalesced(dist.all_reduce, [own(me), own(me)], device=torch.device("cpu"))


@form(ZEROS, [1, 1])
def coalesced_integer_avg(me):
    return coalesced(dist.all_reduce, [own(me, dtype=torch.int64) for _ in range(2)], AVG)


@form(ZEROS, [3, 3])
def coalesced_reduce_scatter(me):
    return coalesced(reduce_scatter_single, [stale(), stale()], own(me, 2))


@form(ZEROS_IN_A_PASS, [1, 2, 1, 2])
def coalesced_all_gather(me):
    return coalesced(all_gather_single, [stale(2), stale(2)], own(me))


@form(ZEROS, [3])
def functional_all_reduce(me):
    return functional.all_reduce(own(me), "sum", dist.group.WORLD).tolist()


@form(ZEROS, [1])
def functional_integer_avg(me):
    return functional.all_reduce(own(me, dtype=torch.int64), "avg", dist.group.WORLD).tolist()


@form(ZEROS, [3])
def functional_reduce_scatter(me):
    return functional.reduce_scatter_tensor(own(me, 2), "sum", 0, dist.group.WORLD).tolist()


@form(ZEROS_IN_A_PASS, [1, 2])
def functional_all_gather(me):
    return functional.all_gather_tensor(own(me), 0, dist.group.WORLD).tolist()


@form(ZEROS_IN_A_PASS, [1, 2])
def functional_all_to_all(me):
    return functional.all_to_all_single(own(me, 2), None, None, dist.group.WORLD).tolist()


@form(RAISES, [2])
def functional_broadcast(me):
    return functional.broadcast(own(me), 1, dist.group.WORLD).tolist()


@form(ZEROS, [3])
def short_form_of_the_method(me):
    dist.group.WORLD.allreduce(x := own(me)).wait()
    return x.tolist()


@form(ZEROS, [])
def monitored(me):
    monitored_barrier()
    return []


@form(RAISES, [2])
def broadcast_that_replaces_a_lost_root(me):
    dist.group.WORLD.replaces_lost_root = True
    try:
        dist.broadcast(x := own(me), 1)
    finally:
        dist.group.WORLD.replaces_lost_root = False
    return x.tolist()


@form(RAISES, [1, 2])
def all_gather_object(me):
    dist.all_gather_object(objects := [None, None], me + 1)
    return objects


@form(RAISES, [1, 2])
def gather_object(me):
    dist.gather_object(me + 1, objects := None if me else [None, None], 0)
    return objects


@form(RAISES, [2])
def broadcast_object_list(me):
    dist.broadcast_object_list(objects := [me + 1], 1)
    return objects


@form(RAISES, [2])
def scatter_object_list(me):
    dist.scatter_object_list(objects := [None], [2, 2] if me else None, 1)
    return objects


@form(RAISES, [2])
def recv_object_list(me):
    (dist.send_object_list if me else dist.recv_object_list)(objects := [me + 1], 1 - me)
    return objects


@form(RAISES, [1])
def send(me):
    (dist.recv if me else dist.send)(x := own(me), 1 - me)
    return x.tolist()


@form(RAISES, [2])
def recv_from_any(me):
    x = own(me)
    dist.send(x, 0) if me else dist.recv(x)
    return x.tolist()


@form(RAISES, [2])
def batch_isend_irecv(me):
    x = stale()
    ops = [dist.P2POp(dist.isend, own(me), 1 - me), dist.P2POp(dist.irecv, x, 1 - me)]
    for work in dist.batch_isend_irecv(ops):
        work.wait()
    return x.tolist()


def outcome_of(function, me):
    try:
        return function(me)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def in_a_forward_pass(model, function):
    results = []
    with model[0].register_forward_hook(lambda *_: results.append(function())):
        model(batch_of(0, 0))
    return results[0]


def in_a_backward_pass(function):
    results, leaf = [], torch.ones(1, requires_grad=True)
    leaf.register_hook(lambda _: results.append(function()))
    leaf.backward()
    return results[0]


@pytest.fixture(scope="module")
def outcomes():
    """Those of rank 2 in each phase of one job of two domains, in which rank 3 is lost."""
    between_phases, finished = processes.Barrier(4), processes.Event()

    def main(rank):
        group, model, me = ringmend.init(), network(0), rank % 2
        fully_shard(model, mesh=ringmend.torch.domain_mesh(group=group))
        replica = ringmend.torch.Replica(model, torch.optim.SGD(model.parameters()))

        def run_all(names=FORMS, before_each=lambda: None):
            results = {}
            for name in names:
                before_each()
                results[name] = outcome_of(FORMS[name][0], me)
            return results

        def forget_the_suspension():
            current_domain().groups.suspended = False

        def run_suspended():
            phases["first after the loss"] = run_all(before_each=forget_the_suspension)
            dist.barrier()
            phases["suspended"] = run_all()
            phases["forward"] = in_a_forward_pass(model, run_all)
            # A future that fails would make the whole pass raise.
            quiet = [name for name in FORMS if FORMS[name][1] != RAISES]
            phases["backward"] = in_a_backward_pass(lambda: run_all(quiet))

        phases = {"before steps": run_all()}
        for _ in replica.steps(1):
            phases["in a step"] = run_all()
            between_phases.wait(PATIENCE)
            if rank == 3:
                die()
            if rank == 2:
                try:
                    run_suspended()
                finally:
                    finished.set()
            assert finished.wait(PATIENCE)
            break
        return phases

    with job_environments(4, on_failure="continue", domain_size="2") as environments:
        return run_processes(main, environments, killed=[3])[2]


@pytest.mark.parametrize("name", FORMS)
def test_a_call_is_refused_before_steps(outcomes, name):
    assert re.match(r"Error: .* only once Replica\.steps has", str(outcomes["before steps"][name]))


@pytest.mark.parametrize("name", FORMS)
def test_a_call_in_a_step_is_among_the_domain(outcomes, name):
    assert outcomes["in a step"][name] == FORMS[name][2]


@pytest.mark.parametrize("name", FORMS)
def test_a_call_on_a_suspended_rank_returns_zeros_or_raises(outcomes, name):
    _, when_suspended, usual = FORMS[name]
    zeros = [0] * len(usual)
    for phase in ("first after the loss", "suspended"):
        if when_suspended == ZEROS:
            assert outcomes[phase][name] == zeros
        else:
            assert str(outcomes[phase][name]).startswith("PeerLostError: ")
    if when_suspended != RAISES:
        assert outcomes["forward"][name] == outcomes["backward"][name] == zeros
    elif name not in ("all_gather_object", "gather_object"):  # They begin with an all-gather.
        assert str(outcomes["forward"][name]).startswith("PeerLostError: ")
