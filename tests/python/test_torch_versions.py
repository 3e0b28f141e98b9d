"""The supported range of torch, and what is refused outside it or on its older versions."""

import re
import sys
import textwrap
import warnings

import pytest
import torch
import torch.distributed as dist
from jobs import ROOT, run_command, run_processes
from torch_jobs import run_torch, torch_environments

import ringmend
import ringmend.torch
from ringmend.torch._compat import TORCH_VERSION, c10d, caches, futures, require_supported_torch
from ringmend.torch._compat.version import NEWEST, OLDEST, import_private, version_text

RANGE = f"{version_text(OLDEST)} to {version_text(NEWEST)}"
TOO_OLD, TOO_NEW = f"{OLDEST[0]}.{OLDEST[1] - 1}.1", f"{NEWEST[0]}.{NEWEST[1] + 1}.0a0+git1a2b"


def test_pyproject_declares_the_same_range_and_tests_both_ends():
    requirements = re.findall(r'"torch([<=>][^"]*)"', (ROOT / "pyproject.toml").read_text())
    assert requirements == [
        f">={version_text(OLDEST)},<{NEWEST[0]}.{NEWEST[1] + 1}",
        f"=={version_text(NEWEST)}.*",
        f"=={version_text(OLDEST)}.*",
    ]


@pytest.mark.parametrize("version", [OLDEST, NEWEST])
@pytest.mark.parametrize("suffix", [".0a0+git1a2b", ".9+cu130"])
def test_the_range_includes_every_build_of_its_ends(monkeypatch, version, suffix):
    monkeypatch.setattr(torch, "__version__", version_text(version) + suffix)
    assert require_supported_torch("anything") is None


@pytest.mark.parametrize("version", [TOO_OLD, TOO_NEW])
def test_outside_the_range_each_part_refuses_by_name(monkeypatch, version):
    def main(_rank):
        def start_backend():
            dist.init_process_group("ringmend", store=dist.HashStore(), rank=0, world_size=1)

        for feature, use in {
            'the backend "ringmend" of torch.distributed': start_backend,
            "ringmend.torch.survive": lambda: ringmend.torch.survive(None),
            "ringmend.torch.domain_mesh": ringmend.torch.domain_mesh,
        }.items():
            with pytest.raises(ringmend.Error) as caught:
                use()
            expected = f"{feature} needs torch {RANGE}, but torch {version} is installed"
            assert str(caught.value) == expected

    monkeypatch.setattr(torch, "__version__", version)
    run_processes(main, [{}])


def test_the_import_succeeds_with_a_torch_that_lacks_the_private_names():
    script = f"""
        import torch, torch._dynamo
        torch.__version__ = {TOO_NEW!r}
        c10d = torch._C._distributed_c10d
        del c10d.AllgatherOptions, c10d.Backend, c10d.WorkResult
        del torch._C._collect_all, torch._C._profiler._RecordFunctionFast
        import ringmend.torch
        print("registered:", "ringmend" in torch.distributed.Backend.backend_list)
    """
    assert "registered: True" in run_command(sys.executable, "-c", textwrap.dedent(script)).stdout


def test_a_supported_torch_that_has_changed_is_named(monkeypatch):
    with pytest.raises(ringmend.Error, match=r"relies on torch\._C\._renamed, which torch"):
        import_private("torch._C", "_renamed")
    with pytest.raises(ringmend.Error, match=r"backend_config of .* _new_process_group_helper"):
        c10d.group_request(None)
    with pytest.raises(ringmend.Error, match=r"new_pg of .* _create_shrunk_process_group"):
        c10d.group_being_shrunk()
    monkeypatch.setattr(torch.futures, "wait_all", lambda futures: [x.wait() for x in futures])
    with pytest.raises(ringmend.Error, match=r"_collect_all in torch\.futures\.<lambda>"):
        futures.intercept_collect_all(lambda _, collected: collected)
    monkeypatch.delattr(torch._C, "_clear_DTensor_sharding_propagator_cache")
    with pytest.raises(ringmend.Error, match="_clear_DTensor_sharding_propagator_cache"):
        caches.clear_dtensor_caches()


def test_the_stated_differences_are_those_of_this_torch():
    import torch.distributed.tensor._random  # Or its names would not be looked up.

    assert hasattr(torch._C.Future, "_set_exception") == futures.FUTURES_HOLD_ERRORS
    options = torch._C._distributed_c10d._DistributedBackendOptions
    assert hasattr(options, "process_group") == c10d.HAS_PYTHON_BACKENDS
    for name in c10d._METHODS_SINCE:
        assert hasattr(dist.ProcessGroup, name) == c10d.has_method(name)
    assert all(callable(caches._attribute(*clearer)) for clearer in caches._CACHE_CLEARERS)


def test_a_gpu_as_device_id_is_bound_or_else_named_in_a_warning(monkeypatch):
    def rank(_me):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            dist.init_process_group("ringmend", device_id=torch.device("cuda:0"))
        dist.all_reduce(x := torch.ones(1), group=dist.new_group([0, 1]))
        assert x == 2
        bound = dist.group.WORLD.bound_device_id
        dist.destroy_process_group()
        return bound, any("device_id needs torch 2.16" in str(each.message) for each in caught)

    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 1)
    expected = (torch.device("cuda:0"), False) if TORCH_VERSION >= (2, 16) else (None, True)
    with torch_environments(2) as environments:
        assert run_processes(rank, environments) == [expected] * 2


def test_shrink_group_works_or_is_refused_by_name():
    def rank(me):
        if me == 0 and TORCH_VERSION >= (2, 14):
            assert dist.shrink_group([1]).size() == 1
        elif me == 0:
            with pytest.raises(ringmend.Error, match=r"^shrink_group needs torch 2\.14 to"):
                dist.shrink_group([1])

    run_torch(rank, 2)


def test_splitting_is_refused_by_name_on_an_older_torch(monkeypatch):
    def rank(_me):
        monkeypatch.setattr(torch, "__version__", "2.15.0")
        with pytest.raises(ringmend.Error, match=r"^split_group needs torch 2\.16\b.* 2\.15\.0 is"):
            dist.group.WORLD.split_group([0])

    run_torch(rank, 1)


def test_a_backend_that_cannot_be_mixed_in_is_refused_by_name(monkeypatch):
    """Before 2.14, torch does not list its own backends among those that others can create."""

    def main(_rank):
        dist.Backend._plugins.pop("NCCL", None)
        with pytest.raises(ringmend.Error, match=r'both "nccl" and "ringmend" needs torch 2\.14'):
            backend = "cpu:ringmend,cuda:nccl"
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)

    if TORCH_VERSION >= (2, 14):
        monkeypatch.setattr(torch, "__version__", "2.13.0")
        monkeypatch.setattr(dist.Backend, "_ensure_backend_registered", lambda name: None)
    run_processes(main, [{}])
