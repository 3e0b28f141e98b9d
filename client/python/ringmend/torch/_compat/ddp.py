"""Private names of DistributedDataParallel, which has no public way to show its buckets."""

from typing import Any

from torch import Tensor, nn


def has_final_buckets(ddp: Any) -> bool:
    """Whether DDP has replaced the buckets of its first pass."""
    return bool(getattr(ddp, "_has_rebuilt_buckets", False))


def make_final_buckets(ddp: Any) -> None:
    """Does now what DDP would do in its next forward pass. All of its ranks must call it."""
    if hasattr(ddp, "reducer") and ddp.reducer._rebuild_buckets():
        ddp._has_rebuilt_buckets = True


def buckets_of(ddp: Any) -> list[list[Tensor]]:
    """The parameters of each bucket, in order. Empty if a gradient is sparse."""
    embeddings = (nn.Embedding, nn.EmbeddingBag)
    is_sparse = any(isinstance(x, embeddings) and x.sparse for x in ddp.modules())
    if is_sparse or not hasattr(ddp, "reducer"):
        return []
    return [bucket.parameters() for bucket in ddp.reducer._get_zeros_like_grad_buckets()]
