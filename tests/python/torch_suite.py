"""Runs PyTorch's own distributed_test suite, from the installed torch, over one backend.

    python torch_suite.py gloo|ringmend [--ranks 8] [--gloo-tests] [--report FILE] [PATTERN...]

The report maps each test's name to "passed", "skipped" or "failed".
"""

import argparse
import collections
import json
import multiprocessing
import os
import sys
import unittest
from pathlib import Path


def load(backend, ranks, patterns, gloo_tests):
    # The suite reads these, and the sets of features, while it is imported.
    os.environ["BACKEND"] = "gloo" if gloo_tests else backend
    os.environ.update(WORLD_SIZE=str(ranks), OMP_NUM_THREADS="1")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    from torch.testing._internal.common_distributed import DistTestCases

    if backend == "ringmend":
        import ringmend.torch  # noqa: F401

        for feature in ("ddp", "subgroup", "plugin"):
            DistTestCases.backend_feature[feature].add(backend)

    # Ranks are forked, so what the tests import lazily is loaded once, here.
    import torch._dynamo
    from torch.testing._internal.distributed import distributed_test

    distributed_test.BACKEND = backend

    class Suite(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
        def setUp(self):
            super().setUp()
            self._start_processes(multiprocessing.get_context("fork").Process)

        def run_test(self, *args):
            # The default group is up by now, and some tests choose their model by this name.
            assert torch.distributed.get_backend() == backend
            distributed_test.BACKEND = os.environ["BACKEND"]
            super().run_test(*args)

    loader = unittest.TestLoader()
    loader.testNamePatterns = patterns or None
    return loader.loadTestsFromTestCase(Suite)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", choices=["gloo", "ringmend"])
    parser.add_argument("patterns", nargs="*", help="shell patterns, such as '*all_gather*'")
    parser.add_argument("--ranks", type=int, default=8, help="with fewer, some tests skip")
    parser.add_argument("--gloo-tests", action="store_true", help="also those reserved for Gloo")
    parser.add_argument("--report", type=Path)
    args = parser.parse_intermixed_args()

    suite = load(args.backend, args.ranks, args.patterns, args.gloo_tests)
    outcomes = {test._testMethodName: "passed" for test in suite}
    result = unittest.TextTestRunner(verbosity=2).run(suite)
    outcomes.update((test._testMethodName, "skipped") for test, _ in result.skipped)
    outcomes.update((test._testMethodName, "failed") for test, _ in result.failures + result.errors)
    if args.report:
        args.report.write_text(json.dumps(outcomes, indent=1) + "\n")
    counts = collections.Counter(outcomes.values())
    print(f"{counts['passed']} passed, {counts['failed']} failed, {counts['skipped']} skipped")
    return 0 if result.wasSuccessful() and counts["passed"] else 1


if __name__ == "__main__":
    sys.exit(main())
