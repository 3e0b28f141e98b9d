"""Each call's result, for each kind of array."""

import array
import gc
import threading
import weakref
from functools import reduce

import ml_dtypes
import numpy as np
import pytest
import torch
from jobs import run_ranks
from numpy.testing import assert_array_equal

DTYPES = [
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *("float16", "float32", "float64", "complex64", "complex128", ml_dtypes.bfloat16),
]


def values(rank, count, part=0):
    return np.arange(count, dtype=np.float32) + 100 * rank + 10 * part


@pytest.mark.parametrize("async_op", [False, True])
def test_every_collective_with_0_1_and_3_elements(daemons, async_op):
    def rank(group):
        me, ranks = group.rank, group.members

        def check(call, *arrays, expect, **options):
            result = call(*arrays, **options, async_op=async_op)
            assert (result.wait() if async_op else result).members == [0, 1, 2]
            if expect is not None:
                assert_array_equal(arrays[0], expect, err_msg=call.__name__)

        for n in (0, 1, 3):
            each = [values(r, n) for r in ranks]
            parts = np.stack([values(me, n, part) for part in ranks])
            mine = [values(r, n, me) for r in ranks]
            one, three = np.empty(n, "f"), np.empty((3, n), "f")
            check(group.all_reduce, values(me, n), expect=sum(each))
            check(group.broadcast, values(me, n), root=1, expect=each[1])
            check(group.reduce, values(me, n), root=2, expect=sum(each) if me == 2 else each[me])
            check(group.all_gather, three, each[me], expect=each)
            check(group.reduce_scatter, one, parts, expect=sum(mine))
            check(group.all_to_all, three, parts, expect=mine)
            root = me == 1
            check(group.gather, three if root else None, each[me], 1, expect=each if root else None)
            check(group.scatter, one, parts if root else None, 1, expect=mine[1])
        check(group.barrier, expect=None)

    run_ranks(rank, daemons=daemons)


@pytest.mark.parametrize("on_failure", ["abort", "continue"])
def test_all_reduce_into_a_separate_output(daemons, on_failure):
    def rank(group):
        for count in (0, 3, 50_000, 700_000):
            x, out = [values(group.rank, count), np.ones(2, "i8")], [np.empty(count, "f")]
            out.append(np.empty(2, "i8"))
            x[0].flags.writeable = False
            group.all_reduce(x, out=out, async_op=True).wait()
            assert_array_equal(out[0], sum(values(r, count) for r in group.members))
            assert out[1].tolist() == [3, 3] and x[1].tolist() == [1, 1]
        x = np.ones(4, "f")
        group.all_reduce(x, out=x)
        assert x.tolist() == [3] * 4
        residual = np.ones(4, "f")
        group.all_reduce(x, "avg", compress="int4", residual=residual)
        assert x.tolist() == [3] * 4 and not residual.any()  # On one host nothing is rounded.

    run_ranks(rank, daemons=daemons, on_failure=on_failure)


def test_bad_options_of_all_reduce_are_named():
    def rank(group):
        x, like = np.ones(4, "f"), np.ones(4, "f")
        for array_, options, text in [
            (x, {"out": np.ones(5, "f")}, r"the output is float32\[5\], but the input is float32"),
            (x, {"out": []}, "one output for each of its 1 inputs, not 0"),
            ([], {"out": [x]}, "one output for each of its 0 inputs, not 1"),
            (x[:3], {"out": x[1:]}, "the output overlaps the input"),
            (x, {"compress": "int2"}, 'unknown compression "int2"; use one of bfloat16, int8'),
            (x, {"compress": "int8", "op": "max"}, "for sum and avg, not for max"),
            (np.ones(4, "i4"), {"compress": "int8"}, "real floats in host memory, but the tensor"),
            (x, {"residual": like}, "a residual needs compression"),
            (x, {"compress": "int8", "residual": x}, "the tensor overlaps the residual"),
            (x, {"compress": "int8", "residual": np.ones(4)}, r"the residual is float64\[4\]"),
            ([x, x[:0]], {"compress": "int8", "residual": like}, "goes with one tensor, not 2"),
        ]:
            with pytest.raises(ValueError, match=text):
                group.all_reduce(array_, **options)
        with pytest.raises(TypeError, match=r'compress must be "bfloat16", .* not torch'):
            group.all_reduce(x, compress=torch.bfloat16)
        group.barrier()

    run_ranks(rank, size=1)


def test_every_dtype_and_op():
    def rank(group):
        for dtype in DTYPES:
            x = np.array([1, 2 + group.rank], dtype)
            group.all_reduce(x)
            assert_array_equal(x, np.array([3, 9], dtype))
        ops = {"prod": np.multiply, "min": np.minimum, "max": np.maximum}
        ops |= {"band": np.bitwise_and, "bor": np.bitwise_or, "bxor": np.bitwise_xor}
        for op, combine in ops.items():
            x = np.array([7 + 3 * group.rank])
            group.all_reduce(x, op)
            assert x[0] == reduce(combine, [7, 10, 13]), op
        flags, mean = np.array([False, group.rank == 1]), np.array(float(group.rank))
        group.all_reduce(flags)
        group.all_reduce(mean, op="avg")
        assert flags.tolist() == [False, True]
        assert mean == 1

    run_ranks(rank)


def test_bfloat16_rounds_once_wherever_the_large_value_is(daemons):
    def rank(group):
        row = [256 if place == group.rank else 1 for place in range(4)]
        for x in (torch.tensor(row, dtype=torch.bfloat16), np.array(row, ml_dtypes.bfloat16)):
            group.all_reduce(x)
            assert x.tolist() == [260] * 4

    run_ranks(rank, 4, daemons)


def test_views_and_other_kinds_of_array_are_written_in_place(daemons):
    def rank(group):
        for view in (np.s_[:, ::2], np.s_[::-1, 1], np.s_[1:3, 2:]):
            whole = np.arange(24.0).reshape(4, 6)
            expected = whole.copy()
            expected[view] *= 2
            group.all_reduce(whole[view].T)
            assert_array_equal(whole, expected)

        unaligned = np.frombuffer(bytearray(8 * 100 + 1), offset=1)
        unaligned[:] = 1
        mixed = [
            torch.nn.Parameter(torch.ones(2)),
            torch.ones(2, 3, dtype=torch.int16).T,
            array.array("d", [1]),
            bytearray([1, 1]),
            unaligned,
        ]
        group.all_reduce(mixed)
        for x in mixed:
            assert set(np.ravel(x.tolist() if torch.is_tensor(x) else x)) == {2}

    run_ranks(rank, 2, daemons)


def test_uneven_parts_and_read_only_inputs(daemons):
    def rank(group):
        x = np.broadcast_to(np.int32(group.rank), group.rank + 1)
        parts = [np.empty(r + 1, np.int32) for r in group.members]
        group.all_gather(parts, x)
        assert np.concatenate(parts).tolist() == [0, 1, 1, 2, 2, 2]

        group.all_to_all(parts, [x + 10 * r for r in group.members])
        assert (np.concatenate(parts) - 10 * group.rank).tolist() == [0, 1, 1, 2, 2, 2]

    run_ranks(rank, daemons=daemons)


def test_send_and_recv_match_by_tag_and_name_the_sender(daemons):
    def rank(group):
        if group.rank == 2:
            # Dropping a handle must not wait for the receiver, who wants tag 2 first.
            group.send(np.array([1.0]), 0, tag=1, async_op=True)
            group.send(np.array([2.0]), 0, tag=2)
        elif group.rank == 0:
            x, y = np.zeros(1), np.zeros(1)
            assert group.recv(x, tag=2).members == [2]
            group.recv(y, 2, tag=1)
            assert (x[0], y[0]) == (2, 1)
        group.barrier()

    run_ranks(rank, daemons=daemons)


def test_subgroup(daemons):
    def rank(group):
        if group.rank == 1:
            return None
        with group.subgroup(np.array([2, 0])) as pair:
            x = np.array([group.rank])
            assert pair.broadcast(x, root=2).members == [0, 2]
            return pair.rank, pair.index, pair.size, pair.members, x[0]

    assert run_ranks(rank, daemons=daemons) == [(0, 0, 2, [0, 2], 2), None, (2, 1, 2, [0, 2], 2)]


def test_shared_arrays_are_zeroed_and_outlive_the_group(daemons):
    def rank(group):
        assert group.empty(0).shape == (0,)
        assert group.empty((), np.int8).shape == ()
        assert group.empty(3, ml_dtypes.bfloat16).dtype == ml_dtypes.bfloat16
        x = group.empty((500, 1000))
        assert x.dtype == np.float32
        assert not x.any()
        x += group.rank + 1
        group.all_reduce(x)
        group.close()
        gc.collect()
        assert (x == 3).all()

    run_ranks(rank, 2, daemons)


def test_a_pending_call_keeps_its_array_alive_and_no_longer():
    def rank(group):
        if group.rank == 1:
            group.recv(np.zeros(1), 0)
            group.all_reduce(np.ones(1000))
            group.barrier()
            return
        x = np.ones(1000)
        alive = weakref.ref(x)
        work = group.all_reduce(x, async_op=True)
        assert not work.done()
        del x, work
        assert alive() is not None
        group.send(np.zeros(1), 1)
        group.barrier()
        group.close()
        assert alive() is None

    run_ranks(rank, 2)


def test_a_blocked_call_lets_other_threads_run(daemons):
    def rank(group):
        # Rank 1 comes to the barrier only once rank 0's second thread has run.
        x = np.zeros(1)
        if group.rank == 0:
            threading.Timer(0.2, group.send, (np.ones(1), 1)).start()
        else:
            group.recv(x, 0)
        group.barrier()
        return x[0]

    assert run_ranks(rank, 2, daemons) == [0, 1]
