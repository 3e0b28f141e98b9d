"""Runs a test's function in each rank of a torch.distributed job."""

import contextlib

import torch._dynamo  # noqa: F401  Optimizers import it: better once here than in every rank.
import torch.distributed as dist
from jobs import free_port, job_environments, run_processes

import ringmend.torch  # noqa: F401


@contextlib.contextmanager
def torch_environments(size, daemons=False):
    """Without daemons, ranks get only torchrun's variables and meet through torch's store."""
    launched = job_environments(size, True) if daemons else contextlib.nullcontext([{}] * size)
    with free_port() as port, launched as environments:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(size)}
        yield [own | shared | {"RANK": str(rank)} for rank, own in enumerate(environments)]


def run_torch(function, size=3, daemons=False, backend="ringmend", killed=()):
    """Returns `function(rank)` of each rank, with the default process group set up."""

    def main(rank):
        dist.init_process_group(backend)
        result = function(rank)
        if dist.is_initialized():
            dist.destroy_process_group()
        return result

    with torch_environments(size, daemons) as environments:
        return run_processes(main, environments, killed)
