import os

import pytest

# Before NumPy and torch load: ranks are forked from this process, which must have no thread pools.
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="")
os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", TOKENIZERS_PARALLELISM="false")
for variable in [name for name in os.environ if name.startswith("RINGMEND_")]:
    del os.environ[variable]

pytest.register_assert_rewrite("runs")


def pytest_configure(config):
    config.addinivalue_line("markers", "sample: one of the tests that CI runs")
