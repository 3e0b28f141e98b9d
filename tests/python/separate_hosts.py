"""Ranks on loopback that count as separate hosts, so that their links compress."""

import contextlib
import resource


@contextlib.contextmanager
def as_a_host_of_its_own():
    """A worker that starts in this block cannot make shared memory, and so is its own host."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 18, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
