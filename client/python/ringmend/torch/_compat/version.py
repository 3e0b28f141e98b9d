"""The versions of torch that Ringmend supports. pyproject.toml declares the same range."""

import torch

import ringmend

OLDEST = (2, 10)
NEWEST = (2, 16)


def _major_and_minor(version: str) -> tuple[int, int]:
    major, minor = version.split(".")[:2]
    return int(major), int(minor)


TORCH_VERSION = _major_and_minor(torch.__version__)


def require_supported_torch(feature: str) -> None:
    """Refuses `feature`, which relies on private names of torch, outside the supported range."""
    if not OLDEST <= _major_and_minor(torch.__version__) <= NEWEST:
        raise ringmend.Error(
            f"{feature} needs torch {_text(OLDEST)} to {_text(NEWEST)}, but torch "
            f"{torch.__version__} is installed"
        )


def _text(version: tuple[int, int]) -> str:
    return "{}.{}".format(*version)
