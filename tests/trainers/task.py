"""What the scripts of this folder train, and the record that test_trainers.py reads.

A pretrained sentence encoder learns to tell two pages of the Python language reference apart.
"""

import json
import os
import signal
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import transformers

NAME = "sentence-transformers/all-MiniLM-L6-v2"
EXAMPLES, BATCH, EPOCHS, RATE = 24, 2, 2, 0.02  # On 4 ranks, an epoch has 3 steps.


def output():
    return Path(os.environ["TASK_OUTPUT"])


def record(**fields):
    with open(output() / "events", "a") as events:
        events.write(json.dumps({"pid": os.getpid(), **fields}) + "\n")


def load_data(count=EXAMPLES):
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    pages = [topics[name].split() for name in ("for", "exceptions")]
    texts = [" ".join(pages[i % 2][4 * i :][:12]) for i in range(count)]
    tokens = tokenizer(texts, truncation=True, max_length=8, return_tensors="pt").input_ids
    return [{"input_ids": row, "labels": i % 2, "index": i} for i, row in enumerate(tokens)]


class Model(torch.nn.Module):
    """Records each batch that it trains on. With TASK_KILL="RANK BATCH", that rank dies there.

    RANK may be "all".
    """

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        # Dropout draws from each rank's generator, so it would depend on the number of ranks.
        self.encoder = transformers.AutoModelForSequenceClassification.from_pretrained(
            NAME,
            num_hidden_layers=2,
            hidden_dropout_prob=0,
            attention_probs_dropout_prob=0,
        ).train()
        self.register_buffer("batches", torch.tensor(0))

    def forward(self, input_ids, labels, index):
        result = self.encoder(input_ids, labels=labels)
        if self.training:
            batch, rank = int(self.batches), dist.get_rank()
            self.batches += 1
            if os.environ.get("TASK_KILL") == f"{rank} {batch}":
                die_once()
            if os.environ.get("TASK_KILL") == f"all {batch}":
                os.kill(os.getpid(), signal.SIGKILL)
            size, loss = dist.get_world_size(), result.loss.item()
            record(batch=batch, rank=rank, size=size, examples=index.tolist(), loss=loss)
        return {"loss": result.loss, "logits": result.logits}


def work_alone():
    """With TASK_KILL="RANK alone" that rank dies here, and the others stay until it is replaced."""
    victim, _, moment = os.environ.get("TASK_KILL", "").partition(" ")
    if moment == "alone" and not (output() / f"alone-{os.getpid()}").exists():
        is_first = len(list(output().glob("alone-*"))) < dist.get_world_size()
        (output() / f"alone-{os.getpid()}").touch()
        if dist.get_rank() == int(victim):
            die_once()
        time.sleep(20 if is_first else 0)


def die_once():
    if not (output() / "killed").exists():
        (output() / "killed").write_text(str(os.getpid()))
        os.kill(os.getpid(), signal.SIGKILL)


def optimizer_of(model):
    return torch.optim.SGD(model.parameters(), RATE, momentum=0.9)


def scheduler_of(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
