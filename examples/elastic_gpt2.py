"""Fine-tunes a pretrained language model with FSDP2. Kill any of its workers while it runs.

pip install transformers tqdm
ringmend run -n 4 --on-failure continue --respawn 10 -- python examples/elastic_gpt2.py

Without --text it learns from the Python language reference, which comes with Python.
"""

import argparse
import hashlib
import os
import uuid
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
import transformers
from huggingface_hub import cached_assets_path
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from tqdm import tqdm

import ringmend.torch


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Fine-tunes a causal language model.")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 file to learn from")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch", type=int, default=12, help="sequences, over all ranks")
    parser.add_argument("--length", type=int, default=128, help="tokens in a sequence")
    parser.add_argument("--directory", help="a folder or a URL for checkpoints")
    parser.add_argument("--output", type=Path, help="for the trained model")
    return parser.parse_args()


def load_sequences(args: argparse.Namespace) -> torch.Tensor:
    text = args.text.read_text("utf-8") if args.text else "\n".join(topics.values())
    # A replacement runs this while the other ranks wait, so the tokens are cached.
    key = hashlib.sha256(f"{args.model} {text}".encode()).hexdigest()
    cached = cached_assets_path("ringmend", "tokens") / key
    if not cached.exists():
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
        partial = cached.with_suffix(f".{uuid.uuid4()}")
        torch.save(torch.tensor(tokenizer(text, verbose=False).input_ids), partial)
        partial.replace(cached)
    tokens: torch.Tensor = torch.load(cached)
    if len(tokens) < args.length:
        raise SystemExit(f"the text has {len(tokens)} tokens, and a sequence needs {args.length}")
    return tokens.unfold(0, args.length, args.length)


def build(args: argparse.Namespace) -> dict[str, Any]:
    device = "cpu"
    if torch.cuda.is_available():
        device = "cuda"
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    # It stays in evaluation mode, since dropout would make the loss depend on the number of ranks.
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model)
    for module in list(model.modules()):
        if type(module).__name__ in model._no_split_modules:  # The transformer's blocks.
            fully_shard(module, mesh=mesh)
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, args.steps)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def train_step(state: dict[str, Any], batch: torch.Tensor, weight: float) -> float:
    """Returns the mean loss of the global batch."""
    batch = batch.to(state["model"].device)
    loss = state["model"](batch, labels=batch, use_cache=False).loss * weight
    loss.backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    state["scheduler"].step()
    loss = loss.detach()
    dist.all_reduce(loss, dist.ReduceOp.AVG)
    return float(loss)


@ringmend.torch.elastic
def train(job: ringmend.torch.ElasticJob, args: argparse.Namespace, data: torch.Tensor) -> None:
    state = build(args)
    sampler = job.sampler(len(data), args.batch)
    save_every = 50 if args.directory else None
    steps = job.steps(args.steps, directory=args.directory, save_every=save_every, **state)
    with tqdm(initial=job.step, total=args.steps, disable=dist.get_rank() != 0) as progress:
        for step in steps:
            loss = train_step(state, data[sampler[step]], sampler.weight)
            progress.set_postfix(loss=f"{loss:.3f}", ranks=dist.get_world_size(), refresh=False)
            progress.update()
    if args.output:  # Inside the function, so that the next rank saves it if rank 0 is lost.
        options = StateDictOptions(full_state_dict=True, cpu_offload=True)
        weights = get_model_state_dict(state["model"], options=options)
        if dist.get_rank() == 0:
            whole = transformers.AutoModelForCausalLM.from_pretrained(args.model)
            whole.load_state_dict(weights)
            whole.save_pretrained(args.output)


def main() -> None:
    args = parse_arguments()
    transformers.logging.disable_progress_bar()
    data = load_sequences(args)
    # Fetches the model and imports its code before joining, so that no other rank waits for that.
    transformers.AutoModelForCausalLM.from_pretrained(args.model)
    print(f"process {os.getpid()} is ready")
    train(args, data)


if __name__ == "__main__":
    main()
