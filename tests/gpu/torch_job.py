"""One rank of a check of the torch backend on CUDA tensors. It needs nothing but torch.

ringmend run -n 2 --embedded -- python torch_job.py
"""

import copy
import os

import torch
import torch.distributed as dist

import ringmend.torch  # noqa: F401


def values(rank, device):
    return torch.arange(12.0, device=device).view(3, 4) + 100 * rank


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
    layers = [torch.nn.Linear(16, 256), torch.nn.Tanh(), torch.nn.Linear(256, 1)]
    alone = torch.nn.Sequential(*layers).to(device, torch.float64)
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


def main():
    rank, gpus = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
    if gpus < int(os.environ["LOCAL_WORLD_SIZE"]):
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_NET="Socket")
    device = torch.device("cuda", rank % gpus)
    torch.cuda.set_device(device)
    dist.init_process_group("ringmend")
    for check in (check_calls, check_streams, check_ddp):
        check(device)
        print(f"{check.__name__} passed")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
