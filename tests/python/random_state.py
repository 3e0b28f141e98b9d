"""Random state for the property test, and a description that is equal only for equal state."""

import argparse
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import pathlib
import random
import types
import warnings

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

Point = collections.namedtuple("Point", "x y")


class Phase(enum.IntEnum):
    WARM_UP = 1


@dataclasses.dataclass(frozen=True, slots=True)
class Best:
    value: object


class Holder:
    def __init__(self, values):
        self.values = values

    def state_dict(self):
        return {"values": self.values}

    def load_state_dict(self, state):
        self.values = state["values"]


DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.complex64]
DTYPES += [torch.int64, torch.uint8, torch.bool, torch.float8_e4m3fn]
CONSTANTS = [
    *(None, True, -(2**70), -0.0, float("nan"), float("-inf"), 1.5j, "é\udc80\n", b"\0\n"),
    *(
        "ringmend.tensor:model.weight",
        bytearray(b"a"),
        range(1, 9, 2),
        slice(None, 3),
        Phase.WARM_UP,
    ),
    *(
        pathlib.Path("a b"),
        pathlib.PurePosixPath("/"),
        decimal.Decimal("0.10"),
        fractions.Fraction(1, 3),
    ),
    *(datetime.datetime(2020, 1, 2, 3, 4, 5, 6, datetime.timezone.utc), datetime.date(2020, 1, 2)),
    *(datetime.timedelta(1, 2, 3), torch.float16, torch.device("cuda", 1), torch.Size([2, 3])),
    *(
        np.float32(0.1),
        np.float64(0.1),
        np.int8(-3),
        np.bool_(True),
        np.str_("ab"),
        np.dtype("<i2"),
    ),
    *(np.datetime64("2020-01-02"), frozenset([1]), (), {}, []),
]


def random_tensor(generator, dtypes=DTYPES, dimensions=(0, 1, 2, 3)):
    """Its elements are small integers, so that no sum of them is rounded."""
    shape = [
        generator.choice([0, 1, 2, 3, 5, 8, 8, 13]) for _ in range(generator.choice(dimensions))
    ]
    seeded = torch.Generator().manual_seed(generator.getrandbits(31))
    return (12 * torch.randint(0, 9, shape, generator=seeded)).to(generator.choice(dtypes))


def random_leaf(generator):
    tensor = random_tensor(generator)
    plain = random_tensor(generator, [torch.float32], [2])
    makers = [
        lambda: generator.choice(CONSTANTS),
        lambda: generator.choice(CONSTANTS),
        lambda: tensor,
        lambda: plain.T,
        lambda: plain[:1].expand(3, -1) if len(plain) else plain,
        lambda: nn.Parameter(plain),
        lambda: plain.to_sparse(),
        lambda: plain.to_sparse_csr(),
        lambda: torch.quantize_per_tensor(plain, 0.5, 3, torch.quint8),
        lambda: plain.numpy().T.astype(generator.choice(["f2", ">i4", "U5", "m8[s]", object])),
        lambda: np.array([(1, 0.5)], [("a", "u1"), ("b", "f8")]),
        lambda: torch.Generator().manual_seed(generator.getrandbits(31)),
        lambda: np.random.Generator(np.random.Philox(generator.getrandbits(31))),
        lambda: np.random.RandomState(generator.getrandbits(31)),
        lambda: random.Random(generator.random()),
    ]
    with warnings.catch_warnings():
        warnings.simplefilter(
            "ignore"
        )  # torch calls CSR tensors beta, and quantized ones deprecated.
        return generator.choice(makers)()


def random_value(generator, depth=3):
    if depth == 0 or generator.random() < 0.25:
        return random_leaf(generator)
    items = [random_value(generator, depth - 1) for _ in range(generator.randrange(4))]
    keys = generator.sample([1, "1", "a.b", "a", None, (2, "x"), 2.5, b"k"], len(items))
    pairs = list(zip(keys, items, strict=True))
    fields = {f"field{i}": item for i, item in enumerate(items)}
    makers = [
        lambda: items,
        lambda: tuple(items),
        lambda: [*items, *items],  # The same objects twice.
        lambda: collections.deque(items, generator.choice([None, 5])),
        lambda: dict(pairs),
        lambda: collections.OrderedDict(pairs),
        lambda: collections.defaultdict(generator.choice([int, list, None]), pairs),
        lambda: collections.Counter({key: len(key) for key in fields}),
        lambda: {*fields},
        lambda: Point(items, 1),
        lambda: Best(items),
        lambda: types.SimpleNamespace(**fields),
        lambda: argparse.Namespace(**fields),
    ]
    return generator.choice(makers)()


class RandomState:
    """What a function would build from `seed`. `train` changes all of it, alike at any size."""

    def __init__(self, seed):
        generator = random.Random(seed)
        size = dist.get_world_size()
        rows = 2 if size % 2 == 0 else 1
        self._seed = seed
        self._meshes = [
            init_device_mesh("cpu", (size,), mesh_dim_names=("all",)),
            init_device_mesh("cpu", (rows, size // rows), mesh_dim_names=("outer", "inner")),
        ]
        self.sharded, self.whole = nn.Module(), nn.Module()
        self._layouts = {}
        for number in range(6):
            zeros = random_tensor(generator, DTYPES[:4], [1, 2, 3]).zero_()
            self._layouts[f"p{number}"] = layout = self._random_layout(
                generator, zeros.ndim, number
            )
            self.sharded.register_parameter(f"p{number}", nn.Parameter(self._place(zeros, *layout)))
        for number in range(4):
            self.whole.register_parameter(
                f"p{number}", nn.Parameter(random_tensor(generator, DTYPES[:1]).zero_())
            )
        self.sharded.tied, self.whole.tied = self.sharded.p0, self.whole.p1
        self.whole.register_buffer("growing", torch.empty(0))
        self.whole.register_buffer("unset", None)
        self.moments = torch.optim.Adam(self.sharded.parameters(), lr=0.5)
        kind = generator.choice(
            [
                torch.optim.AdamW,
                torch.optim.RMSprop,
                torch.optim.Adamax,
                torch.optim.Adafactor,
                torch.optim.Rprop,
            ]
        )
        first = [self.whole.p0, self.whole.p1]
        is_zero = generator.random() < 0.3
        self.optimizer = (
            ZeroRedundancyOptimizer(first, torch.optim.Adam) if is_zero else kind(first)
        )
        self.values = {"kept": random_value(generator), "replaced": random_value(generator)}
        self.holder = Holder(random_value(generator))
        self.total = self._place(torch.zeros(3, 5), *self._random_layout(generator, 2, 0, True))

    def objects(self):
        names = ("sharded", "whole", "moments", "optimizer", "values", "holder", "total")
        return {name: getattr(self, name) for name in names}

    def _random_layout(self, generator, dimensions, number, may_be_partial=False):
        mesh = self._meshes[number % 2 if not may_be_partial else generator.randrange(2)]
        partial = Partial(generator.choice(["sum", "avg", "max"]))

        def placement():
            dim, factor = generator.randrange(dimensions), generator.choice([2, 3])
            kinds = [Replicate(), Shard(dim), Shard(dim), _StridedShard(dim, split_factor=factor)]
            return generator.choice(kinds + [partial] * 4 * may_be_partial)

        return mesh, [placement() for _ in range(mesh.ndim)]

    def _place(self, whole, mesh, placements):
        """It follows torch's own way to split a tensor, and not that of the code under test."""
        local = whole
        for placement, count, index in zip(
            placements, mesh.shape, mesh.get_coordinate(), strict=True
        ):
            if placement.is_partial():
                local = local / count if placement.reduce_op == "sum" else local
            elif not placement.is_replicate():
                local = placement._split_tensor(local, count, with_padding=False)[0][index]
        local = local.clone(memory_format=torch.contiguous_format)
        return DTensor.from_local(local, mesh, placements, shape=whole.shape, stride=whole.stride())

    def train(self):
        generator = random.Random(self._seed + 10**6)

        def like(x, dtype=None):
            seeded = torch.Generator().manual_seed(generator.getrandbits(31))
            return (12 * torch.randint(1, 9, x.shape, generator=seeded)).to(dtype or x.dtype)

        for name, layout in self._layouts.items():
            parameter = getattr(self.sharded, name)
            parameter.detach().to_local().copy_(self._place(like(parameter), *layout).to_local())
            if generator.random() < 0.8:
                moment = self._place(like(parameter, torch.float32), *layout)
                self.moments.state[parameter] = {
                    "step": torch.tensor(3.0),
                    "exp_avg": moment,
                    "note": "text",
                }
        self.optimizer.add_param_group({"params": [self.whole.p2], "lr": 0.25})
        for parameter in self.whole.parameters():
            parameter.data.copy_(like(parameter))
            parameter.grad = like(parameter) if parameter.numel() and parameter.ndim else None
        self.optimizer.step()
        self.whole.p3.requires_grad_(False)
        self.whole.growing, self.whole.unset = random_tensor(generator), random_tensor(generator)
        self.values["replaced"] = random_value(generator)
        self.values["added"] = random_value(generator)
        late = random_tensor(generator, DTYPES[:2], [1, 2])
        self.holder.values = [
            random_value(generator),
            self._place(late, *self._random_layout(generator, late.ndim, 1)),
        ]
        self.values["parameter"] = self.whole.p0.detach()
        total = self._place(like(self.total), self.total.device_mesh, self.total.placements)
        self.total.to_local().copy_(total.to_local())

    def describe(self):
        assert self.sharded.tied is self.sharded.p0
        assert self.values["parameter"].data_ptr() == self.whole.p0.data_ptr()
        optimizers = [self.moments, getattr(self.optimizer, "optim", self.optimizer)]
        total = self.total
        reduced = [Replicate() if x.is_partial() else x for x in total.placements]
        local = total.to_local().clone()
        for dim, placement in enumerate(total.placements):
            if placement.is_partial():
                op = getattr(dist.ReduceOp, placement.reduce_op.upper())
                dist.all_reduce(local, op, total.device_mesh.get_group(dim))
        return describe(
            {
                "modules": [dict(x.state_dict(keep_vars=True)) for x in (self.sharded, self.whole)],
                "optimizers": [_sorted_state(x.state_dict()) for x in optimizers],
                "values": self.values,
                "holder": self.holder.values,
                "total": [local, str(reduced)],
            }
        )


def _sorted_state(state):
    groups = [sorted(group.items()) for group in state["param_groups"]]
    return sorted((key, sorted(x.items())) for key, x in state["state"].items()), groups


def describe(value):
    """Lists that hold the type and the bits of every part of `value`."""
    kind = type(value).__name__
    if isinstance(value, DTensor):
        return [
            kind,
            str(value.placements),
            value.shape,
            describe(value.detach().to_local()),
            value.requires_grad,
        ]
    if isinstance(value, torch.Tensor):
        dense = value.dequantize() if value.is_quantized else value.detach().to_dense()
        data = (
            dense.contiguous().reshape(-1).clone().view(torch.uint8).tolist()
            if dense.numel()
            else []
        )
        return [kind, value.layout, value.dtype, value.shape, value.requires_grad, data]
    if isinstance(value, np.ndarray):
        return [kind, value.dtype, value.shape, repr(value.tolist())]
    if isinstance(value, dict):
        factory = getattr(value, "default_factory", None)
        return [kind, factory, [[repr(key), describe(x)] for key, x in value.items()]]
    if isinstance(value, list | tuple | collections.deque):
        return [kind, getattr(value, "maxlen", None), *map(describe, value)]
    if isinstance(value, set):
        return [kind, sorted(value)]
    if isinstance(value, Best):
        return [kind, describe(value.value)]
    if isinstance(value, types.SimpleNamespace | argparse.Namespace):
        return [kind, describe(dict(sorted(vars(value).items())))]
    if isinstance(value, torch.Generator):
        return [kind, describe(value.get_state())]
    if isinstance(value, np.random.Generator | np.random.RandomState):
        return [kind, describe(value._bit_generator.state)]
    return [kind, value.getstate() if isinstance(value, random.Random) else repr(value)]
