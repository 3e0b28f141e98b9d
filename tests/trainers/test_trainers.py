"""Each script of this folder runs on Gloo as it is, and on Ringmend with CHANGES made to it.

scripts/test-trainers runs this in a network namespace, since Ray listens on every interface.
"""

import collections
import functools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import safetensors.torch
import task
import torch

HERE = Path(__file__).parent
BATCHES = task.EPOCHS * task.EXAMPLES // (4 * task.BATCH)
DECORATE = ("def main():", "@elastic\ndef main():")
CHANGES = {
    "transformers": [
        (
            "from transformers import Trainer",
            "from ringmend.transformers import Trainer, elastic",
        ),
        DECORATE,
    ],
    "accelerate": [
        (
            "from accelerate import Accelerator",
            "from ringmend.accelerate import Accelerator, elastic",
        ),
        DECORATE,
        ("range(task.EPOCHS)", "accelerator.epochs(task.EPOCHS)"),
    ],
    "lightning": [
        (
            "lightning.pytorch.strategies import DDPStrategy",
            "ringmend.lightning import RingmendStrategy, elastic",
        ),
        DECORATE,
        ("DDPStrategy()", "RingmendStrategy()"),
    ],
    "fabric": [
        ("from lightning import Fabric", "from ringmend.lightning import Fabric, elastic"),
        DECORATE,
        ("range(task.EPOCHS)", "fabric.epochs(task.EPOCHS, scheduler=scheduler)"),
    ],
    "ray": [
        (
            "from ray.train.torch import TorchTrainer,",
            "from ringmend.ray import TorchTrainer, epochs,",
        ),
        ("range(task.EPOCHS)", "epochs(task.EPOCHS, loader, model=model, optimizer=optimizer)"),
    ],
}
VARIANTS = [*CHANGES, "transformers-fsdp", "accelerate-fsdp"]
# Accelerate shards only on accelerators. This makes it do so on the host too, on both backends.
FSDP_ON_THE_HOST = """
import accelerate.state as state
def initialize(self, *args, fsdp_plugin=None, original=state.AcceleratorState.__init__, **kwargs):
    original(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
    if fsdp_plugin is not None:
        self.fsdp_plugin = fsdp_plugin
        self.distributed_type = state.PartialState().distributed_type = state.DistributedType.FSDP
state.AcceleratorState.__init__ = initialize
"""


class Run:
    def __init__(self, variant, backend, options="", **variables):
        name, _, fsdp = variant.partition("-")
        script = (HERE / f"with_{name}.py").read_text()
        for old, new in CHANGES[name] if backend == "ringmend" else []:
            assert script.count(old) == 1
            script = script.replace(old, new)
        script = script.replace("@elastic", f"@elastic({options})") if options else script
        launcher = {
            "gloo": [
                sys.executable,
                "-m",
                "torch.distributed.run",
                "--nproc-per-node=4",
                "--no-python",
            ],
            "ringmend": ["ringmend", "run", "-n", "4", "--on-failure", "continue", "--"],
        }[backend]
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder)
            (output / "train.py").write_text((FSDP_ON_THE_HOST if fsdp else "") + script)
            variables |= {"TASK_OUTPUT": folder, "TASK_FSDP": fsdp}
            variables["PYTHONPATH"] = f"{HERE}:{os.environ['PYTHONPATH']}"
            command = [*([] if name == "ray" else launcher), sys.executable, output / "train.py"]
            subprocess.run(command, env=os.environ | variables, check=True, timeout=600)
            (output / "events").touch()
            self.events = [json.loads(x) for x in (output / "events").read_text().splitlines()]
            self.victim = int((output / "killed").read_text()) if "TASK_KILL" in variables else None
            self.weights = load_weights(output / "final")
            self.checkpoints = sorted(x.parent.name for x in output.glob("*/trainer_state.json"))
        self.batches = [event for event in self.events if "batch" in event]

    def curve(self):
        """For each batch, its examples and their mean loss, when it was last trained on."""
        latest = collections.defaultdict(dict)
        for event in self.batches:
            latest[event["batch"]][event["size"], event["rank"]] = event
        curve = []
        for _, events in sorted(latest.items()):
            shares = [x for (size, _), x in events.items() if size == min(events)[0]]
            examples = sorted(example for share in shares for example in share["examples"])
            loss = sum(share["loss"] * len(share["examples"]) for share in shares) / len(examples)
            curve.append((examples, pytest.approx(loss, abs=1e-5)))
        return curve

    def others(self, key):
        return [event for event in self.events if key in event]


def load_weights(folder):
    if (folder / "last.ckpt").exists():
        saved = torch.load(folder / "last.ckpt")["state_dict"]
    else:
        saved = safetensors.torch.load_file(folder / "model.safetensors")
    model = task.Model()
    model.load_state_dict({key.removeprefix("model."): value for key, value in saved.items()})
    return model.state_dict()


@functools.cache
def on_gloo(variant):
    return Run(variant, "gloo")


def assert_same_training(run, expected):
    assert len(run.curve()) == BATCHES
    assert [(x, loss.expected) for x, loss in run.curve()] == expected.curve()
    torch.testing.assert_close(run.weights, expected.weights, atol=1e-5, rtol=0)
    assert run.checkpoints == expected.checkpoints
    epochs = [
        {x["epoch"]: x["evaluated"] for x in each.others("epoch")} for each in (run, expected)
    ]
    assert epochs[0] == epochs[1]
    for ours, theirs in zip(run.others("history"), expected.others("history"), strict=True):
        for key in ("step", "epoch", "loss", "learning_rate"):
            logs = [[x.get(key, -1) for x in each["history"]] for each in (ours, theirs)]
            assert logs[0] == pytest.approx(logs[1], abs=1e-3)


@pytest.mark.parametrize("name", CHANGES)
def test_at_most_three_lines_change(name):
    assert len(CHANGES[name]) <= 3
    assert all("\n" not in old + new for old, new in CHANGES[name] if (old, new) != DECORATE)


@pytest.mark.parametrize("variant", VARIANTS)
def test_without_faults_it_trains_as_on_gloo(variant):
    assert_same_training(Run(variant, "ringmend"), on_gloo(variant))


# Batch 3 is the first of the second epoch.
@pytest.mark.parametrize(("rank", "batch"), [(0, 4), (2, 3)])
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_kill_changes_nothing(variant, rank, batch):
    run = Run(variant, "ringmend", TASK_KILL=f"{rank} {batch}")
    assert_same_training(run, on_gloo(variant))
    before, after = ({x["pid"] for x in run.batches if x["batch"] == n} for n in (0, BATCHES - 1))
    assert before - after == {run.victim}
    assert len(after - before) == (variant == "ray")  # Only Ray starts a replacement here.
    for pid in before & after:
        counts = collections.Counter(x["batch"] for x in run.batches if x["pid"] == pid)
        finished = [n for n, count in counts.items() if count > 1 and n < batch]
        # The script for Accelerate accumulates two batches in a step.
        assert len(finished) <= (3 if "accelerate" in variant else 1)


def test_ray_does_not_hang_if_a_worker_is_replaced_before_the_others_report():
    assert_same_training(Run("ray", "ringmend", TASK_KILL="1 alone"), on_gloo("ray"))


@pytest.mark.parametrize("variant", ["transformers", "accelerate", "lightning", "fabric"])
def test_a_job_that_is_killed_whole_resumes_from_its_directory(variant, tmp_path):
    options = f"directory={str(tmp_path)!r}, save_every=1, keep=1"
    with pytest.raises(subprocess.CalledProcessError):
        Run(variant, "ringmend", options, TASK_KILL="all 4")
    resumed = Run(variant, "ringmend", options)
    finished = Run(variant, "ringmend", options)
    assert 0 < min(event["batch"] for event in resumed.batches) <= 4
    assert finished.batches == []
    for run in (resumed, finished):
        torch.testing.assert_close(run.weights, on_gloo(variant).weights, atol=1e-5, rtol=0)
    assert len(os.listdir(tmp_path)) == 1
