"""The JAX primitive behind every collective: its shapes, its derivatives and its lowering.

It has an ordered effect. So JAX passes a token from each call to the next, also from one compiled
program to another, and XLA can neither reorder two calls nor drop one.
"""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import dispatch, effects  # JAX has no public way to declare an ordered effect.
from jax._src.core import abstract_token
from jax.core import ShapedArray
from jax.extend.core import Effect, Primitive
from jax.interpreters import ad, batching, mlir

from ringmend import _core
from ringmend._core import Verb
from ringmend._group import Group, Op
from ringmend.jax._errors import typed_errors, wait_for_calls

if not hasattr(_core, "xla_handler"):
    raise ImportError("Ringmend was built without jaxlib: install that, and build Ringmend again")

_TARGET = "ringmend_call"
_OPS = get_args(Op)
_IN_PLACE = (Verb.ALL_REDUCE, Verb.BROADCAST, Verb.REDUCE)
_TRANSPOSES = {
    Verb.ALL_REDUCE: Verb.ALL_REDUCE,
    Verb.BROADCAST: Verb.REDUCE,
    Verb.REDUCE: Verb.BROADCAST,
    Verb.ALL_GATHER: Verb.REDUCE_SCATTER,
    Verb.REDUCE_SCATTER: Verb.ALL_GATHER,
}


class _CallEffect(Effect):
    def __str__(self) -> str:
        return "Ringmend"


class _Call(NamedTuple):
    group: int  # The number by which the handler knows it.
    rank: int
    size: int
    verb: Verb
    op: str
    root: int


_EFFECT = _CallEffect()
_numbers = weakref.WeakKeyDictionary[Group, int]()
_call_p = Primitive(_TARGET)
_call_p.multiple_results = True


def bind(
    leaves: Sequence[Any], group: Group, verb: Verb, op: str = "sum", root: int = 0
) -> list[jax.Array]:
    if not isinstance(group, Group):
        raise TypeError(f"group must be a ringmend.Group, not {type(group).__name__}")
    if op not in _OPS:
        raise ValueError(f"op must be one of {', '.join(_OPS)}, not {op!r}")
    if not 0 <= root < 2**31:
        raise ValueError(f"the root must be a rank, not {root}")
    if group not in _numbers:
        _numbers[group] = _core.xla_register(group._native)
        # JAX dispatches ahead, so a program's last calls may not have begun when it closes.
        group._before_close = group._root._before_close = wait_for_calls
    # Only these two shapes depend on the size, so the other programs outlive a change of members.
    size = 0 if verb in _IN_PLACE else group.size
    call = _Call(_numbers[group], group.rank, size, verb, op, root)
    return _bind([jnp.asarray(leaf) for leaf in leaves], call)


def _bind(arrays: Sequence[Any], call: _Call) -> list[jax.Array]:
    results = list(_call_p.bind(*arrays, call=call)) if arrays else []
    if call.verb is Verb.REDUCE and call.rank != call.root:
        return [jnp.zeros_like(x) for x in results]
    return results


def _run_eagerly(*arrays: jax.Array, call: _Call) -> Any:
    with typed_errors():
        return dispatch.apply_primitive(_call_p, *arrays, call=call)


def _shapes(*arrays: ShapedArray, call: _Call) -> tuple[list[ShapedArray], set[Effect]]:
    def result(x: ShapedArray) -> ShapedArray:
        if call.verb in _IN_PLACE:
            return x
        shape = (call.size, *x.shape) if call.verb is Verb.ALL_GATHER else x.shape[1:]
        return ShapedArray(shape, x.dtype)

    for x in arrays:
        if not jnp.issubdtype(x.dtype, jnp.number) and x.dtype != bool:
            raise TypeError(f"{call.verb.name.lower()}: a leaf has the type {x.dtype}")
    return [result(x) for x in arrays], {_EFFECT}


def _is_kept(operand: Any) -> bool:
    """Whether it is an argument that the program's caller has not donated.

    A call that works in place then needs a copy, which the handler makes faster than XLA would.
    """
    if not isinstance(operand, mlir.ir.BlockArgument):
        return False
    function: Any = operand.owner.owner
    if str(getattr(function, "sym_name", "")) != '"main"':
        return False
    attributes = (
        function.arg_attrs[operand.arg_number] if "arg_attrs" in function.attributes else ()
    )
    return "tf.aliasing_output" not in attributes and "jax.buffer_donor" not in attributes


def _lower(context: Any, *operands: Any, call: _Call) -> Any:
    aliases = {i: i for i, x in enumerate(operands) if call.verb in _IN_PLACE and not _is_kept(x)}
    rule = jax.ffi.ffi_lowering(_TARGET, has_side_effect=True, operand_output_aliases=aliases)
    with_token = context.replace(
        avals_in=[*context.avals_in, abstract_token],
        avals_out=[*context.avals_out, abstract_token],
    )
    numbers = {"group": call.group, "verb": call.verb.value, "root": call.root}
    attributes = {name: np.int64(number) for name, number in numbers.items()}
    token = context.tokens_in.get(_EFFECT)
    *results, token = rule(with_token, *operands, token, op=call.op, **attributes)
    context.set_tokens_out(context.tokens_in.update_tokens(mlir.TokenSet({_EFFECT: token})))
    return results


def _apply_linear(values: Sequence[Any], call: _Call) -> list[Any]:
    """For tangents and cotangents. Zeros are sent too, since other ranks' may differ."""
    is_float = [jnp.issubdtype(_type_of(x).dtype, jnp.inexact) for x in values]
    floats = [ad.instantiate_zeros(x) for x, flag in zip(values, is_float, strict=True) if flag]
    results = iter(_bind(floats, call))
    return [next(results) if flag else x for x, flag in zip(values, is_float, strict=True)]


def _type_of(value: Any) -> Any:
    return value.aval if isinstance(value, ad.Zero) else jax.typeof(value)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, call: _Call) -> Any:
    if call.op not in ("sum", "avg"):
        raise TypeError(f'op="{call.op}" has no derivative: use jax.lax.stop_gradient')
    return _call_p.bind(*primals, call=call), _apply_linear(tangents, call)


def _transpose(cotangents: Sequence[Any], *inputs: Any, call: _Call) -> Any:
    """The result is the derivative of the sum of all ranks' functions."""
    transposed = call._replace(verb=_TRANSPOSES[call.verb])
    if call.verb is Verb.REDUCE_SCATTER:
        scale = call.size if call.op == "avg" else 1
        results = [x / scale for x in _apply_linear(cotangents, transposed._replace(op="sum"))]
    else:
        results = _apply_linear(cotangents, transposed)
    return [y if ad.is_undefined_primal(x) else None for x, y in zip(inputs, results, strict=True)]


def _batch(arrays: Sequence[Any], axes: Sequence[int | None], *, call: _Call) -> Any:
    """No verb treats the last axis specially."""
    moved = [x if a is None else jnp.moveaxis(x, a, -1) for x, a in zip(arrays, axes, strict=True)]
    results = _call_p.bind(*moved, call=call)
    return results, [None if a is None else x.ndim - 1 for x, a in zip(results, axes, strict=True)]


for _allowed in (
    effects.ordered_effects,
    effects.lowerable_effects,
    effects.control_flow_allowed_effects,
    effects.custom_derivatives_allowed_effects,
    effects.remat_allowed_effects,
):
    _allowed.add_type(_CallEffect)
jax.ffi.register_ffi_target(_TARGET, _core.xla_handler(), platform="cpu")
_call_p.def_impl(_run_eagerly)
_call_p.def_effectful_abstract_eval(_shapes)
mlir.register_lowering(_call_p, _lower, platform="cpu", cacheable=False)  # For _is_kept.
ad.primitive_jvps[_call_p] = _jvp
ad.primitive_transposes[_call_p] = _transpose
batching.primitive_batchers[_call_p] = _batch
