"""The versions of torch that Ringmend supports. pyproject.toml declares the same range."""

import importlib
from typing import Any

import torch

import ringmend

Version = tuple[int, int]

OLDEST = (2, 10)
NEWEST = (2, 16)


def _major_and_minor(version: str) -> Version:
    major, minor = version.split(".")[:2]
    return int(major), int(minor)


TORCH_VERSION = _major_and_minor(torch.__version__)


def require_supported_torch(feature: str, since: Version = OLDEST) -> None:
    """Refuses `feature`, which relies on private names of torch, outside the supported range.

    `since` narrows the range for a feature that the older versions cannot provide.
    """
    if not since <= _major_and_minor(torch.__version__) <= NEWEST:
        versions = " to ".join(map(version_text, sorted({since, NEWEST})))
        raise ringmend.Error(
            f"{feature} needs torch {versions}, but torch {torch.__version__} is installed"
        )


def version_text(version: Version) -> str:
    return "{}.{}".format(*version)


def torch_has_changed(what: str) -> ringmend.Error:
    """The error for a supported version that differs from its release, as a patched one may."""
    return ringmend.Error(
        f"Ringmend relies on {what}, which torch {torch.__version__} does not have: use an "
        f"official release of torch {version_text(OLDEST)} to {version_text(NEWEST)}"
    )


class _Absent:
    """Stands for a name that an unsupported torch lacks. It can also be a base class."""


def import_private(module: str, name: str) -> Any:
    """`from module import name`, which may fail only with a supported version of torch.

    torch imports this package through its entry point, also for programs that do not use it.
    Outside the range, `require_supported_torch` refuses whatever would use the result.
    """
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        if OLDEST <= TORCH_VERSION <= NEWEST:
            raise torch_has_changed(f"{module}.{name}") from error
        return _Absent
