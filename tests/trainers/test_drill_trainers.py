"""`ringmend drill` under each framework and on the examples, which also survive a real kill."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.warm_python import warm_python

SCRIPT = Path(__file__).with_name("drilled_trainers.py")
EXAMPLES = Path(__file__).parents[2] / "examples"
FRAMEWORKS = ["transformers", "lightning", "accelerate", "fabric"]
LIBRARIES = (
    *("ringmend.trl", "ringmend.lightning", "ringmend.torch._elastic.driver", "peft"),
    "transformers.models.gpt2.modeling_gpt2",
)


@pytest.fixture(scope="module")
def python():
    with warm_python(*LIBRARIES) as command:
        yield command


def ringmend(folder, flags, *command, code=0):
    result = subprocess.run(
        ["ringmend", *flags.split(), "--", *command],
        cwd=folder,
        env={**os.environ, "HF_HUB_OFFLINE": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=1200,
    )
    print(result.stdout)
    assert result.returncode == code
    return result.stdout


def contents(folder):
    """With the times, since a drill might write the same bytes again."""
    paths = folder.rglob("*")
    return {x: (x.is_file() and x.read_bytes(), x.lstat().st_mtime_ns) for x in paths}


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_drill_passes_and_leaves_a_real_run_alone(python, tmp_path, framework):
    ringmend(tmp_path, "run -n 2 --on-failure continue", python, SCRIPT, framework)
    before = contents(tmp_path)
    output = ringmend(tmp_path, "drill -n 2 --yes", python, SCRIPT, framework)
    assert re.search(r"reference +[56] steps", output)  # It has not resumed.
    assert ("shrunk to 1" in output) == (framework in ("transformers", "lightning"))
    assert contents(tmp_path) == before


@pytest.mark.parametrize("framework", ["transformers", "fabric"])
def test_an_average_that_only_a_hook_holds_is_found(python, tmp_path, framework):
    output = ringmend(tmp_path, "drill -n 2 --yes", python, SCRIPT, framework, "ema", code=1)
    assert re.search(r"replaced +DIFFERS +<Model>\.layers\.0\.weight", output)


@pytest.mark.parametrize(
    "example",
    [
        "stream_pretraining.py",
        "lightning_fashion_mnist.py",
        "trl_lora.py --length 16",
        "elastic_gpt2.py --length 16 --batch 3",
    ],
)
def test_an_example_passes(python, tmp_path, example):
    name, *flags = example.split()
    ringmend(tmp_path, "drill -n 3 --steps 4 --yes", python, EXAMPLES / name, *flags)
    assert not contents(tmp_path)


def trainer_of_rank_0(folder):
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (
                (process / "cwd").resolve() == folder
                and (process / "cmdline").read_bytes().startswith(os.fsencode(sys.executable))
                and bytes(EXAMPLES) in (process / "cmdline").read_bytes()
                and b"_standby" not in (process / "cmdline").read_bytes()
                and b"RINGMEND_RANK=0" in (process / "environ").read_bytes().split(b"\0")
            ):
                return int(process.name)
    raise AssertionError("rank 0 is not running")


@pytest.mark.parametrize(
    ("example", "progress", "result"),
    [
        ("stream_pretraining.py", "step 40 ", "bytes.pt"),
        ("lightning_fashion_mnist.py", "epoch 1 ", "classifier/final.ckpt"),
        ("trl_lora.py", "'loss'", "lora-adapter/adapter_model.safetensors"),
    ],
    ids=["stream", "lightning", "trl"],
)
def test_an_example_survives_a_kill(tmp_path, example, progress, result):
    run = ["ringmend", "run", "-n", "3", "--on-failure", "continue", "--respawn", "3"]
    with subprocess.Popen(
        [*run, "--", sys.executable, EXAMPLES / example],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as job:
        try:
            for line in job.stdout:
                print(line, end="")
                if re.search(progress, line):
                    os.kill(trainer_of_rank_0(tmp_path), signal.SIGKILL)
                    break
            print(output := job.stdout.read())
            assert job.wait() == 0
        finally:
            job.kill()
    assert "rank 0 was lost" in output and (tmp_path / result).exists()
