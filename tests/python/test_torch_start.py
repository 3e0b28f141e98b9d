"""How init_process_group finds the other ranks."""

import os
import re
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist
from jobs import ROOT, job_environments, run_command, run_processes
from torch_jobs import run_torch, torch_environments

import ringmend
from ringmend.torch._rendezvous import Exchange


def count_ranks(group=None):
    x = torch.ones(1)
    dist.all_reduce(x, group=group)
    return x.item()


def test_init_again_after_destroy(daemons, tmp_path):
    def rank(me):
        store = dist.FileStore(str(tmp_path / "store"))  # Keeps its keys, as torchrun's does.
        counts = [count_ranks()]
        for _ in range(2):
            dist.destroy_process_group()
            dist.init_process_group("ringmend", store=store, rank=me, world_size=2)
            counts.append(count_ranks())
        return counts

    assert run_torch(rank, 2, daemons) == [[2, 2, 2]] * 2


@pytest.mark.parametrize(("outer", "inner"), [("gloo", "ringmend"), ("ringmend", "gloo")])
def test_a_subgroup_may_have_another_backend(outer, inner):
    def rank(me):
        pair = dist.new_group([1, 2], backend=inner)
        return count_ranks(), count_ranks(pair) if me else None

    assert run_torch(rank, backend=outer) == [(3, None), (3, 2), (3, 2)]


def test_listen_chooses_the_address():
    def rank(me):
        os.environ["RINGMEND_LISTEN"] = f"127.0.0.{2 + me}:0"
        dist.init_process_group("ringmend")
        listening = {c.laddr.ip for c in psutil.Process().net_connections() if c.status == "LISTEN"}
        assert any(ip.endswith(f"127.0.0.{2 + me}") for ip in listening)
        assert count_ranks() == 2
        dist.destroy_process_group()

    with torch_environments(2) as environments:
        run_processes(rank, environments)


def test_a_world_size_that_contradicts_the_launcher_is_refused():
    def rank(me):
        with pytest.raises(ValueError, match="world size is 3, but the job has 1"):
            dist.init_process_group("ringmend", store=dist.HashStore(), rank=me, world_size=3)

    with job_environments(1) as environments:
        run_processes(rank, environments)


def test_the_rank_that_never_reaches_the_store_is_named(tmp_path):
    def rank(me):
        store, limit = dist.FileStore(str(tmp_path / "store")), timedelta(seconds=2)
        with pytest.raises(ringmend.TimeoutError, match="rank 2 did not reach") as caught:
            dist.init_process_group("ringmend", store=store, rank=me, world_size=3, timeout=limit)
        return caught.value.ranks

    assert run_processes(rank, [{}, {}]) == [[2], [2]]


def test_what_an_earlier_attempt_left_in_the_store_is_not_believed():
    store = dist.HashStore()

    def gather(rank, attempt):
        time.sleep(0.1 if rank == 0 else 0)  # The others first meet the old keys.
        return Exchange(store, rank, 3, timeout=60).all_gather("ports", f"{attempt}{rank}")

    with ThreadPoolExecutor(3) as pool:
        for attempt in "ab":
            expected = [f"{attempt}{rank}" for rank in range(3)]
            assert list(pool.map(gather, range(3), attempt * 3)) == [expected] * 3


def test_torchrun_restarts_the_job(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        textwrap.dedent("""
        import os, torch, torch.distributed as dist, ringmend.torch
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        dist.init_process_group("ringmend")
        if (attempt, dist.get_rank()) == (0, 1):
            os.kill(os.getpid(), 9)
        x = torch.ones(1)
        dist.all_reduce(x, async_op=True).get_future().wait()
        print(f"attempt {attempt}: sum {x.item()}")
        """)
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    result = run_command(*torchrun, "--nproc-per-node=2", "--max-restarts=1", script)
    assert result.returncode == 0
    assert re.findall(r"attempt \d: sum \d", result.stdout) == ["attempt 1: sum 2"] * 2


def test_two_hosts_where_the_stores_host_knows_itself_as_loopback():
    """As on Debian, whose /etc/hosts gives the machine's own name the address 127.0.1.1."""
    train = """if True:
        import torch, torch.distributed as dist, ringmend.torch
        dist.init_process_group("ringmend")
        x = torch.ones(1)
        dist.all_reduce(x)
        print(f"sum {x.item()}")
    """
    hosts = """
        mount -t tmpfs none /run
        ip netns add other
        ip link add near type veth peer name far netns other
        ip address add 10.9.0.1/24 dev near
        ip -n other address add 10.9.0.2/24 dev far
        for link in lo near; do ip link set $link up; done
        for link in lo far; do ip -n other link set $link up; done
        export WORLD_SIZE=2 MASTER_PORT=29500
        RANK=0 MASTER_ADDR=127.0.1.1 "$@" &
        RANK=1 MASTER_ADDR=10.9.0.1 ip netns exec other "$@"
        wait $!
    """
    private = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
    result = run_command(*private, "sh", "-ec", hosts, "sh", sys.executable, "-c", train)
    assert result.returncode == 0
    assert result.stdout.count("sum 2.0") == 2


def test_ddp_example():
    example = [sys.executable, ROOT / "examples/ddp_fashion_mnist.py", "--epochs", 1]
    result = run_command("ringmend", "run", "-n", 2, "--", *example)
    assert result.returncode == 0
    assert float(re.search(r"test accuracy ([\d.]+)%", result.stdout)[1]) > 78
