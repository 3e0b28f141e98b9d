"""ringmend.jax. JAX starts threads, so only the forked ranks import it."""

import re
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from jobs import PATIENCE, ROOT, die, run_ranks, signal_soon, with_a_replacement

import ringmend


def load():
    import jax

    import ringmend.jax

    return jax, jax.numpy, ringmend.jax


def check_values(group):
    jax, jnp, rj = load()
    own = jnp.arange(6.0).reshape(3, 2) + group.rank
    everyone = np.stack([np.arange(6.0).reshape(3, 2) + rank for rank in range(3)])
    tree = {"w": own, "rest": [jnp.int8(group.rank), 1.5, None, own.astype(jnp.bfloat16)]}

    def calls(tree):
        return (
            rj.all_reduce(tree, group=group),
            rj.all_reduce(tree["w"].T, op="max", group=group),
            rj.broadcast(tree, 1, group=group),
            rj.all_gather(tree, group=group),
            rj.reduce_scatter(tree["w"], op="avg", group=group),
        )

    for summed, largest, second, gathered, scattered in (calls(tree), jax.jit(calls)(tree)):
        np.testing.assert_array_equal(summed["w"], everyone.sum(0))
        assert summed["rest"][:3] == [3, 4.5, None]
        assert summed["rest"][3].dtype == jnp.bfloat16
        np.testing.assert_array_equal(summed["rest"][3].astype(float), everyone.sum(0))
        np.testing.assert_array_equal(largest, everyone[2].T)
        np.testing.assert_array_equal(second["w"], everyone[1])
        np.testing.assert_array_equal(gathered["w"], everyone)
        assert gathered["rest"][0].tolist() == [0, 1, 2]
        np.testing.assert_array_equal(scattered, everyone.mean(0)[group.index])
    np.testing.assert_array_equal(own, everyone[group.rank])  # The input is unchanged.
    assert rj.all_reduce({}, group=group) == {}
    mapped = jax.vmap(lambda row: rj.all_gather(row, group=group))(own)
    np.testing.assert_array_equal(mapped, everyone.transpose(1, 0, 2))


def check_derivatives(group):
    """Against JAX's own, of the sum of all ranks' functions in one process."""
    jax, jnp, rj = load()
    inputs = jnp.asarray(np.random.default_rng(0).normal(size=(3, 3, 2)), jnp.float32)
    pairs = [
        (lambda x: rj.all_reduce((x, 1), group=group)[0], lambda xs, _: xs.sum(0)),
        (lambda x: rj.all_reduce(x, op="avg", group=group), lambda xs, _: xs.mean(0)),
        (lambda x: rj.broadcast(x, 2, group=group), lambda xs, _: xs[2]),
        (lambda x: rj.all_gather(x, group=group), lambda xs, _: xs),
        (lambda x: rj.reduce_scatter(x, op="avg", group=group), lambda xs, r: xs.mean(0)[r]),
    ]

    def own_loss(x):
        def body(total, scale):
            return total + sum(jnp.sin(call(x * scale) + group.rank).sum() for call, _ in pairs), 0

        return jax.lax.scan(body, 0.0, jnp.array([1.0, 2.0]))[0]

    def total_loss(xs):
        terms = [(plain, r, scale) for _, plain in pairs for r in range(3) for scale in (1, 2)]
        return sum(jnp.sin(plain(xs * scale, r) + r).sum() for plain, r, scale in terms)

    expected = jax.jit(jax.grad(total_loss))(inputs)[group.rank]
    for loss in (own_loss, jax.checkpoint(own_loss)):
        np.testing.assert_allclose(jax.jit(jax.grad(loss))(inputs[group.rank]), expected, atol=1e-4)
    with pytest.raises(TypeError, match='op="max" has no derivative'):
        jax.grad(lambda x: rj.all_reduce(x, op="max", group=group))(1.0)


def check_order(group):
    """One rank's first operand is slow to compute, and another rank ignores a result."""
    jax, jnp, rj = load()

    @jax.jit
    def program(x):
        rounds = 30 if group.rank == 0 else 0
        slow = jax.lax.fori_loop(0, rounds, lambda _, m: jnp.tanh(m @ m), x)[0, 0] * 0 + 1
        first = rj.all_reduce(slow, group=group)
        second = rj.all_reduce(jnp.float32(10), group=group)
        return (jnp.float32(3) if group.rank == 1 else first), second

    results = [program(jnp.ones((200, 200))) for _ in range(3)]
    assert [[float(x) for x in each] for each in results] == [[3, 30]] * 3


def check_bad_arguments(group):
    jax, jnp, rj = load()
    with pytest.raises(ValueError, match=r"op must be one of .*, not 'mean'"):
        rj.all_reduce(1.0, op="mean", group=group)
    with pytest.raises(TypeError, match=r"group must be a ringmend\.Group"):
        rj.all_reduce(1.0, group=None)
    with pytest.raises(ValueError, match="an element for each of the 3 members"):
        rj.reduce_scatter(jnp.ones(4), group=group)
    with pytest.raises(ValueError, match="the root, rank 7, is not in this group"):
        rj.broadcast(1.0, 7, group=group)
    with pytest.raises(TypeError, match="sync cannot be traced"):
        jax.jit(lambda x: rj.sync(x, group=group))(1.0)
    assert rj.all_reduce(1, group=group) == 3  # None of these has harmed later calls.


def test_calls_and_then_a_loss_under_abort():
    def main(group):
        for check in (check_values, check_derivatives, check_order, check_bad_arguments):
            check(group)
        jax, jnp, rj = load()
        step = jax.jit(lambda x: rj.all_reduce(x, group=group))
        step(jnp.ones(100_000)).block_until_ready()
        if group.rank == 1:
            time.sleep(0.5)  # The others may not have finished that call.
            die()
        with pytest.raises(ringmend.PeerLostError) as compiled, rj.typed_errors():
            step(step(jnp.ones(100_000)))
        with pytest.raises(ringmend.PeerLostError) as eager:
            rj.all_reduce(1, group=group)
        return compiled.value.ranks, eager.value.ranks

    assert run_ranks(main, killed=[1]) == [([1], [1]), None, ([1], [1])]


def test_the_mean_is_over_the_survivors_and_a_replacement_gets_the_tree():
    def main(is_replacement):
        jax, jnp, rj = load()
        seed = 0 if is_replacement else 7
        state = {"key": jax.random.key(seed), "w": [jnp.full(3, seed, jnp.bfloat16)], "means": ()}
        state["steps"] = 0
        with ringmend.init() as group:
            mean = jax.jit(lambda x: rj.all_reduce(x, op="avg", group=group))
            means = []
            deadline = time.monotonic() + PATIENCE
            while time.monotonic() < deadline:
                state = rj.sync(state, group=group)
                if (state["steps"], group.rank, is_replacement) == (1, 0, False):
                    die()
                means.append(float(mean(jnp.float32(group.rank))))
                state["steps"] += 1
                if state["steps"] > 2 and group.size == 3:
                    break
        key = jax.random.key_data(state["key"]).tolist()
        return (state["steps"], key, state["w"][0].tolist()), means

    (state, means), (other, _), (received, later_means) = with_a_replacement(main)
    assert state == other == received
    assert received[1:] == ([0, 7], [7, 7, 7])
    assert (means[:2], means[-1], later_means) == ([1, 1.5], 1, [1])


@pytest.mark.parametrize("elements", [1, 1_000_000])  # XLA chooses a thread by the program's size.
def test_ctrl_c_ends_a_wait(elements):
    def main(group):
        jax, jnp, rj = load()
        step = jax.jit(lambda x: rj.all_reduce(jnp.sin(x), group=group))
        x = step(jnp.ones(elements)).block_until_ready()
        if group.rank == 1:
            with pytest.raises(ringmend.PeerLostError):
                group.recv(bytearray(1), 0)
            return
        with pytest.raises(KeyboardInterrupt), group, rj.typed_errors():
            signal_soon()
            step(x).block_until_ready()

    run_ranks(main, size=2)


def test_the_example_trains_through_a_kill_and_a_replacement():
    command = ["ringmend", "run", "-n", "3", "--on-failure", "continue", "--respawn", "1"]
    command += ["--failure-timeout", f"{PATIENCE}s", "--"]
    command += [sys.executable, str(ROOT / "examples/jax_fashion_mnist.py"), "--steps", "1000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        try:
            output, pids, frozen = "", {}, False
            for line in job.stdout:
                output += line
                if joined := re.search(r"\[(\d)\] +process (\d+) has joined", line):
                    pids.setdefault(joined[1], []).append(joined[2])
                if "step 100 " in line:
                    subprocess.run(["kill", "-KILL", pids["0"][0]], check=True)
                    # The others would finish before the replacement has imported JAX.
                    subprocess.run(["kill", f"-{signal.SIGSTOP:d}", pids["1"][0]], check=True)
                    frozen = True
                if frozen and len(pids["0"]) == 2:
                    subprocess.run(["kill", "-CONT", pids["1"][0]], check=True)
                    frozen = False
            assert job.wait(PATIENCE) == 0
        finally:
            job.terminate()
    results = re.findall(r"test accuracy ([\d.]+)% +weights (\w+)", output)
    assert len(results) == 3 and len(set(results)) == 1
    assert float(results[0][0]) > 80
