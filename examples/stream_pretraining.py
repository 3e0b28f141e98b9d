"""Pre-trains a small language model of bytes on a stream. Kill any of its workers while it runs.

ringmend run -n 3 --on-failure continue --respawn 3 -- python examples/stream_pretraining.py

Name any text files after the script. Without them it reads the source of Python's standard library.
"""

import argparse
import functools
import random
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import ringmend.torch

LENGTH, WIDTH, SHUFFLE_BUFFER = 64, 64, 1000


def read_part(files: list[Path], part: int, parts: int) -> Iterator[bytes]:
    """Cuts the files into sequences, and yields one in every `parts` of them."""
    number = 0
    for path in files:
        with path.open("rb") as file:
            while len(sequence := file.read(LENGTH + 1)) > LENGTH:
                if number % parts == part:
                    yield sequence
                number += 1


def shuffled_part(files: list[Path], part: int, parts: int) -> Iterator[bytes]:
    """`job.stream` seeds `random` for each part and pass, so a recovery refills the same buffer."""
    buffer = []
    for sequence in read_part(files, part, parts):
        buffer.append(sequence)
        if len(buffer) == SHUFFLE_BUFFER:
            yield buffer.pop(random.randrange(SHUFFLE_BUFFER))
    yield from random.sample(buffer, len(buffer))


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, WIDTH)
        self.positions = nn.Parameter(torch.zeros(LENGTH, WIDTH))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0, "gelu", batch_first=True)
            for _ in range(2)
        )
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, tokens: Tensor) -> Tensor:
        """The mean loss of predicting each byte from those before it."""
        hidden = self.embedding(tokens[:, :-1]) + self.positions
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH)
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return nn.functional.cross_entropy(self.head(hidden).mT, tokens[:, 1:])


@ringmend.torch.elastic
def train(job: ringmend.torch.ElasticJob, args: argparse.Namespace) -> None:
    torch.manual_seed(0)
    model = DistributedDataParallel(Model())
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
    stream = job.stream(functools.partial(shuffled_part, args.files), args.parts, args.batch)
    for step in job.steps(args.steps, model=model, optimizer=optimizer, scheduler=scheduler):
        loss = model(torch.tensor([list(sequence) for sequence in next(stream)]))
        optimizer.zero_grad()
        (loss * stream.weight).backward()
        optimizer.step()
        scheduler.step()
        if dist.get_rank() == 0 and (step + 1) % 20 == 0:
            print(f"step {step + 1}  loss {loss.item():.3f}")
    if dist.get_rank() == 0:
        torch.save(model.module.state_dict(), args.output)


def main() -> None:
    library = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    parser = argparse.ArgumentParser(description="Pre-trains a language model of bytes.")
    parser.add_argument("files", nargs="*", type=Path, default=library, help="text to learn from")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--parts", type=int, default=12, help="streams, and so the most ranks")
    parser.add_argument("--batch", type=int, default=24, help="sequences: a multiple of --parts")
    parser.add_argument("--output", type=Path, default="bytes.pt", help="for the trained weights")
    train(parser.parse_args())


if __name__ == "__main__":
    main()
