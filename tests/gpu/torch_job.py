"""One rank of a check of the torch backend on CUDA tensors. It needs nothing but torch.

ringmend run -n 2 --embedded -- python torch_job.py
"""

import copy
import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import ringmend.torch  # noqa: F401


def values(rank, device):
    return torch.arange(12.0, device=device).view(3, 4) + 100 * rank


def small_model():
    return torch.nn.Sequential(torch.nn.Linear(16, 256), torch.nn.Tanh(), torch.nn.Linear(256, 1))


def shard(model, device):
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    return model


def check_calls(device):
    rank, size = dist.get_rank(), dist.get_world_size()
    everyone = [values(other, device) for other in range(size)]
    for async_op in (False, True):
        for view in (lambda x: x, lambda x: x.T):
            x = view(values(rank, device))
            work = dist.all_reduce(x, async_op=async_op)
            if async_op:
                work.wait()
            assert torch.equal(x, view(sum(everyone)))

    gathered = torch.zeros(size * 3, 4, device=device)
    future = dist.all_gather_into_tensor(gathered, everyone[rank], async_op=True).get_future()
    doubled = future.then(lambda done: done.value()[0] * 2).wait()
    assert torch.equal(doubled, torch.cat(everyone) * 2)

    x = values(rank, device) if rank == 0 else None
    out = torch.zeros(4, 3, device=device).T
    dist.scatter(out, [x] * size if rank == 0 else None, src=0)
    assert torch.equal(out, everyone[0])

    sent = dist.isend(values(rank, device), (rank + 1) % size)
    assert dist.recv(out) == (rank - 1) % size
    sent.wait()
    assert torch.equal(out, everyone[rank - 1])


def check_ddp(device):
    """Averaged gradients are those of one model that sees every rank's batch."""
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    alone = small_model().to(device, torch.float64)
    shared = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(alone), bucket_cap_mb=0.001)
    optimizer = torch.optim.SGD([*alone.parameters(), *shared.parameters()], lr=0.01)
    for batches in torch.randn(5, size, 8, 16, dtype=torch.float64).to(device):
        optimizer.zero_grad()
        alone(batches).square().mean().backward()
        shared(batches[rank]).square().mean().backward()
        optimizer.step()
    torch.testing.assert_close(list(shared.parameters()), list(alone.parameters()))


def check_streams(device):
    """A call follows the work that is queued before it, on whichever stream is current."""
    size = dist.get_world_size()
    with torch.cuda.stream(torch.cuda.Stream()):
        for reduce in (
            dist.all_reduce,
            lambda x: dist.all_reduce(x, async_op=True).wait(),
            dist.group.WORLD.group.all_reduce,
        ):
            x = torch.zeros(1 << 20, device=device)
            torch.cuda._sleep(200_000_000)
            reduce(x.add_(1))
            assert x.sum().item() == size << 20


def check_mean_of_bfloat16(device):
    x = torch.arange(1.0, 33.0, device=device).bfloat16()
    mean = x.clone()
    dist.all_reduce(mean, dist.ReduceOp.AVG)
    assert torch.equal(mean, x)


def check_fsdp2(device):
    """Sharded training follows one model that sees every rank's batch."""
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    alone = small_model().to(device, torch.float64)
    sharded = shard(copy.deepcopy(alone), device)
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.01) for model in (alone, sharded)]
    for batches in torch.randn(5, size, 8, 16, dtype=torch.float64).to(device):
        alone(batches).square().mean().backward()
        sharded(batches[rank]).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    gathered = [parameter.full_tensor() for parameter in sharded.parameters()]
    torch.testing.assert_close(gathered, list(alone.parameters()))


def check_float8(device):
    if torch.cuda.get_device_capability(device) >= (9, 0):
        x = torch.ones(5, device=device).to(torch.float8_e4m3fn)
        dist.all_reduce(x)
        assert x.float().tolist() == [dist.get_world_size()] * 5


def check_graph(device):
    size = dist.get_world_size()
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options.config.max_ctas = 4
    group = dist.new_group(pg_options=options)
    x = torch.ones(1024, device=device)
    dist.all_reduce(x, dist.ReduceOp.MAX, group)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_reduce(x, group=group)
        dist.all_reduce(x, group=group, async_op=True).wait()
    graph.replay()
    graph.replay()
    assert x.tolist() == [size**4] * 1024


def check_contexts(device):
    """The thread that completes futures has left the other GPUs alone."""
    others = set(range(torch.cuda.device_count())) - {device.index}
    assert not any(torch._C._cuda_hasPrimaryContext(index) for index in others)


def choose_device():
    """This rank's GPU, or the host if TORCH_JOB_DEVICE says so, to check the scripts themselves."""
    if os.environ.get("TORCH_JOB_DEVICE") == "cpu":
        return torch.device("cpu")
    rank, gpus = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
    if gpus < int(os.environ["LOCAL_WORLD_SIZE"]):
        # NCCL lets ranks share a GPU only if it takes them for different hosts.
        os.environ.update(
            NCCL_HOSTID=f"rank{rank}",
            NCCL_NET="Socket",
            NCCL_SOCKET_IFNAME="lo",
            NCCL_IB_DISABLE="1",
        )
    torch.cuda.set_device(rank % gpus)
    return torch.device("cuda", rank % gpus)


def main():
    device = choose_device()
    dist.init_process_group("ringmend")
    checks = [check_calls, check_mean_of_bfloat16, check_ddp, check_fsdp2]
    if device.type == "cuda":
        checks += [check_streams, check_float8, check_contexts]
        checks += [] if "RINGMEND_WORKER" in os.environ else [check_graph]
    for check in checks:
        check(device)
        print(f"{check.__name__} passed")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
