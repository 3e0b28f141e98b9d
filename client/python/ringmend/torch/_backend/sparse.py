"""All-reduce of sparse tensors, which DDP needs for embeddings with sparse gradients."""

import torch

import ringmend


def all_reduce_sparse(
    group: ringmend.Group, tensor: torch.Tensor, op: str, timeout: float | None
) -> None:
    """Gathers every rank's entries and adds them up in rank order, so all get the same bits."""
    if op != "sum":
        raise ValueError(f"a sparse tensor can only be summed, not reduced with {op}")
    own = tensor.detach().coalesce()
    layouts = torch.empty(group.size, 1 + own.dim(), dtype=torch.int64)
    group.all_gather(layouts, torch.tensor([own._nnz(), *own.shape]), timeout=timeout)
    shapes = layouts[:, 1:].tolist()
    if any(shape != shapes[0] for shape in shapes):
        raise ringmend.MismatchError(f"the ranks' sparse tensors have the shapes {shapes}")
    counts = layouts[:, 0].tolist()

    def gathered(entries: torch.Tensor) -> torch.Tensor:
        everyone = entries.new_empty(sum(counts), *entries.shape[1:])
        group.all_gather(everyone.split(counts), entries, timeout=timeout)
        return everyone

    indices, values = gathered(own.indices().T).T, gathered(own.values())
    total = torch.sparse_coo_tensor(indices, values, own.shape, check_invariants=True)
    with torch.no_grad():
        tensor.copy_(total.coalesce())
