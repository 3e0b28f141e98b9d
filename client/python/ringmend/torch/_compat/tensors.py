"""Private names of torch's tensors and their subclasses."""

import torch
from torch import Tensor


def is_sharded(tensor: Tensor) -> bool:
    """Whether it is a DTensor. Importing that class would slow down every program's start."""
    return hasattr(tensor, "_local_tensor")


def local_part(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor, or any other tensor itself.

    The public `to_local` goes through autograd, and returns a new view at each call.
    """
    return getattr(tensor, "_local_tensor", tensor)


def waited_for(tensor: Tensor) -> Tensor:
    """The plain tensor behind the result of a functional collective, or any other tensor itself.

    That result is of a private class, which has no memory of its own to export.
    """
    plain: Tensor = tensor.trigger_wait() if hasattr(tensor, "trigger_wait") else tensor
    return plain


def multiply_all(tensors: list[Tensor], factor: float) -> None:
    """Multiplies in place. On a GPU it launches one kernel, and a loop one for each tensor."""
    torch._foreach_mul_(tensors, factor)
