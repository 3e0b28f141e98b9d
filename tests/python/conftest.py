import os
from pathlib import Path

import pytest

# Before NumPy and torch load: ranks are forked from this process, which must have no thread pools.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
for variable in [name for name in os.environ if name.startswith("RINGMEND_")]:
    del os.environ[variable]

import ringmend  # noqa: E402

# In a build tree the package is build/python/ringmend, and the executable is in build/bin.
os.environ["PATH"] = f"{Path(ringmend.__file__).parents[2] / 'bin'}:{os.environ['PATH']}"


@pytest.fixture(params=[False, True], ids=["embedded", "daemons"])
def daemons(request):
    return request.param


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="run the long form of the seeded tests")


@pytest.fixture
def is_long(request):
    return request.config.getoption("--long")
