"""Applies the `pg_options` of a script that was written for torch's NCCL backend."""

import warnings

import torch.distributed as dist

import ringmend

_UNSET = -(2**31)  # NCCL's mark for a field that is not set.


def apply_nccl_options(group: ringmend.Group, options: object) -> None:
    """Must come before the group's first GPU call. Side streams always have a high priority."""
    if not dist.is_nccl_available() or not isinstance(options, dist.ProcessGroupNCCL.Options):
        return
    config = options.config
    numbers = (config.min_ctas, config.max_ctas, config.cga_cluster_size)
    net = getattr(config, "net_name", None) or ""
    if (net or numbers != (_UNSET,) * 3) and not group._native.configure_nccl(*numbers, net):
        warnings.warn(
            "a daemon takes NCCL's configuration from its environment, and not from pg_options",
            RuntimeWarning,
            stacklevel=2,
        )
