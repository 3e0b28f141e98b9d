"""How init_process_group finds the other ranks."""

import ctypes
import itertools
import os
import re
import socket
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from jobs import PATIENCE, ROOT, job_environments, processes, run_command, run_processes
from torch_jobs import run_torch, torch_environments

import ringmend
from ringmend.torch._backend import rendezvous as _rendezvous
from ringmend.torch._backend.rendezvous import Exchange

CLONE_NEWUSER, CLONE_NEWNET = 0x10000000, 0x40000000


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


def unshare(flags):
    assert ctypes.CDLL(None, use_errno=True).unshare(flags) == 0, os.strerror(ctypes.get_errno())


def two_hosts():
    """Returns a function that moves each of two forked ranks into a network namespace of its own.

    Rank r has 10.9.0.(r+1) on eth0, 10.8.0.(r+1) on ib0, and the same address as the other on
    docker0. Its host's name resolves to 127.0.1.1.
    """
    pids, entered, wired = processes.Array("i", 2), processes.Barrier(2), processes.Barrier(2)

    def ip(*commands):
        subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)

    def enter(me):
        unshare(CLONE_NEWNET)
        pids[me] = os.getpid()
        ip("link set lo up", "link add docker0 type veth peer name unused")
        ip("address add 172.17.0.1/16 dev docker0", "link set docker0 up")
        entered.wait(PATIENCE)
        if me == 0:
            ip(*(f"link add {x} type veth peer name {x} netns {pids[1]}" for x in ("eth0", "ib0")))
        wired.wait(PATIENCE)
        for name, network in (("eth0", 9), ("ib0", 8)):
            ip(f"address add 10.{network}.0.{me + 1}/24 dev {name}", f"link set {name} up")
        wired.wait(PATIENCE)
        socket.gethostname = lambda: "127.0.1.1"

    return enter


def listening_on():
    sockets = psutil.Process().net_connections()
    return {c.laddr.ip.removeprefix("::ffff:") for c in sockets if c.status == "LISTEN"}


def test_the_address_of_each_host_with_a_file_store(tmp_path):
    def rank(me):
        enter(me)
        stores = (dist.FileStore(str(tmp_path / str(n)), 2) for n in itertools.count())

        def addresses(**variables):
            with mock.patch.dict(os.environ, variables):
                dist.init_process_group("ringmend", store=next(stores), rank=me, world_size=2)
            assert count_ranks() == 2
            result = listening_on()
            dist.destroy_process_group()
            return result

        eth, ib = {f"10.9.0.{me + 1}"}, {f"10.8.0.{me + 1}"}
        assert addresses() == eth
        assert addresses(GLOO_SOCKET_IFNAME="ib0", NCCL_SOCKET_IFNAME="eth") == ib
        assert addresses(NCCL_SOCKET_IFNAME="^docker,eth") == ib
        assert addresses(GLOO_SOCKET_IFNAME="ib0", RINGMEND_LISTEN=f"10.9.0.{me + 1}:0") == eth
        assert addresses(RINGMEND_LISTEN="0.0.0.0:0") <= {"0.0.0.0", "::"}
        with pytest.raises(
            ValueError, match='rank 1: NCCL_SOCKET_IFNAME: "=ib" matches no interface'
        ):
            addresses(NCCL_SOCKET_IFNAME="=ib" if me else "ib")
        with pytest.raises(
            ringmend.Error, match=r"rank 1 has only the loopback address.*/etc/hosts"
        ):
            addresses(GLOO_SOCKET_IFNAME="lo" if me else "eth0")

        # Behind NAT, a rank announces an address that it cannot bind.
        with (
            mock.patch.object(_rendezvous, "init_with_ranks", side_effect=InterruptedError) as init,
            pytest.raises(InterruptedError),
        ):
            addresses(RINGMEND_LISTEN=f"10.7.0.{me + 1}:7400")
        assert init.call_args.kwargs["peers"] == ("10.7.0.1:7400", "10.7.0.2:7400")
        assert init.call_args.kwargs["listen"] == "0.0.0.0:7400"

    def in_a_user_namespace(_):
        user, group = os.getuid(), os.getgid()
        unshare(CLONE_NEWUSER)
        for name, text in (
            ("setgroups", "deny"),
            ("uid_map", f"0 {user} 1"),
            ("gid_map", f"0 {group} 1"),
        ):
            Path("/proc/self", name).write_text(text)
        run_processes(rank, [{}, {}])

    enter = two_hosts()
    run_processes(in_a_user_namespace, [{}], watchdog=False)


def test_a_trainer_may_start_a_job_of_its_own(daemons, tmp_path):
    """Each trainer's two children inherit its variables, and one of them has its rank too."""

    def trainer(me):
        def child(rank):
            store = dist.FileStore(str(tmp_path / str(me)), 2)
            dist.init_process_group("ringmend", store=store, rank=rank, world_size=2)
            x = torch.tensor([me + 1])
            dist.all_reduce(x)
            dist.destroy_process_group()
            return x.item()

        sums = run_processes(child, [{}, {}])
        dist.init_process_group("ringmend")
        count = count_ranks()
        dist.destroy_process_group()
        return sums, count

    with torch_environments(2) as shared, job_environments(2, daemons) as launched:
        environments = [a | b for a, b in zip(shared, launched, strict=True)]
        assert run_processes(trainer, environments, watchdog=False) == [([2, 2], 2), ([4, 4], 2)]


def test_ddp_example():
    example = [sys.executable, ROOT / "examples/ddp_fashion_mnist.py", "--epochs", 1]
    result = run_command("ringmend", "run", "-n", 2, "--", *example)
    assert result.returncode == 0
    assert float(re.search(r"test accuracy ([\d.]+)%", result.stdout)[1]) > 78
