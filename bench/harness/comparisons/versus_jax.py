"""Times a jitted all-reduce beside JAX's own psum over Gloo. As a program, it is one rank."""

import json
import os
import statistics
import sys
import time
from typing import Any

from support.processes import JobError, Processes

from harness.text import MIB, format_number, print_table

RANKS, SIZE, CALLS = 2, 25 * MIB, 5


def check_jax(rounds: int) -> None:
    """A jitted all-reduce of 25 MiB on 2 ranks, beside JAX's own psum over Gloo."""
    with Processes() as job:
        command = [sys.executable, "-m", __name__, str(job.reserve_port()), str(rounds)]
        rows = job.run_ranks([(command, variables) for variables in job.plan_job(RANKS)])
    table = [
        [x["input"], *map(format_number, (x["ours"], x["psum"])), f"{x['psum'] / x['ours']:.1f}x"]
        for x in rows
    ]
    print_table(["Input", "`all_reduce` (ms)", "`psum` (ms)", "Ratio"], table)


def milliseconds(function: Any, x: Any) -> float:
    x = function(x).block_until_ready()  # Both ranks leave this call together.
    start = time.perf_counter()
    for _ in range(CALLS):
        x = function(x).block_until_ready()
    seconds = time.perf_counter() - start
    if x.addressable_data(0)[-1] != RANKS ** (CALLS + 1):
        raise JobError("a sum is wrong")
    return seconds / CALLS * 1e3


def main(port: int, rounds: int) -> None:
    import jax
    import numpy as np

    import ringmend.jax

    output, _ = os.fdopen(os.dup(1), "w"), os.dup2(2, 1)  # Gloo writes to standard output.
    group = ringmend.init()
    address = f"127.0.0.1:{port}"
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(address, RANKS, group.rank, coordinator_bind_address=address)
    mesh, split = jax.sharding.Mesh(jax.devices(), "ranks"), jax.P("ranks")
    ones = np.ones(SIZE // 4, np.float32)
    sharding = jax.NamedSharding(mesh, split)
    psum = jax.shard_map(
        lambda x: jax.lax.psum(x, "ranks"), mesh=mesh, in_specs=split, out_specs=split
    )
    contestants: dict[str, tuple[Any, Any]] = {
        "ours": (lambda x: ringmend.jax.all_reduce(x, group=group), lambda: jax.numpy.array(ones)),
        "psum": (psum, lambda: jax.make_array_from_process_local_data(sharding, ones.copy())),
    }
    for label, donated in (("Donated", (0,)), ("Kept", ())):
        compiled = {k: jax.jit(f, donate_argnums=donated) for k, (f, _) in contestants.items()}
        times: dict[str, list[float]] = {name: [] for name in contestants}
        for _ in range(rounds):
            for name, (_, make_input) in contestants.items():
                times[name].append(milliseconds(compiled[name], make_input()))
        medians = {name: statistics.median(each) for name, each in times.items()}
        print(json.dumps({"input": label, **medians}), file=output, flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
