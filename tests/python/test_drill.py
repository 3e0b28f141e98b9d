"""`ringmend drill`, on drilled_script.py. The ranks are forks, which saves their imports."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.warm_python import warm_python

from ringmend._drill.compare import Comparison, Outcome
from ringmend._drill.records import Plan
from ringmend._drill.trial import Command, run_trial

SCRIPT = str(Path(__file__).with_name("drilled_script.py"))
LIBRARIES = ("torch._dynamo", "ringmend.torch._elastic.driver")
REPLACED, SHRUNK = Plan(2, 5, victim=0, kill_step=3), Plan(2, 5, 1, 3, smaller_size=1)


@pytest.fixture(scope="module", autouse=True)
def _own_folder(tmp_path_factory):
    folders = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", os.pathsep.join(map(os.path.abspath, folders)))
        patch.chdir(tmp_path_factory.mktemp("drill"))
        with warm_python(*LIBRARIES) as python:
            patch.setenv("PATH", f"{python.parent}:{os.environ['PATH']}")
            yield


def drill(folder, flags, *program, answer="", python="python"):
    return subprocess.run(
        ["ringmend", "drill", *flags.split(), "--", python, *program],
        cwd=folder,
        input=answer,
        capture_output=True,
        text=True,
        timeout=600,
    )


def trial(plan, *flags):
    return run_trial(Command(shutil.which("ringmend"), ["python"], [SCRIPT, *flags]), plan)


def contents(folder):
    return {str(x.relative_to(folder)): x.read_bytes() for x in folder.rglob("*") if x.is_file()}


@pytest.fixture(scope="module")
def comparison():
    undisturbed = trial(Plan(2, 5))
    assert undisturbed.failure is None, undisturbed.output
    return Comparison(undisturbed, undisturbed)


def test_a_correct_script_passes_and_a_real_runs_files_stay(tmp_path):
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "checkpoints/real").write_text("checkpoint")
    (tmp_path / "model.pt").write_text("weights")
    before = contents(tmp_path)
    result = drill(tmp_path, "-n 2", SCRIPT, answer="y\n")
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.findall(r"^rank (\d) killed in step 3, (.*?)  +same +(.*)", result.stdout, re.M) == [
        ("0", "replaced", "bit for bit"),
        ("1", "replaced", "bit for bit"),
        ("0", "shrunk to 1", "up to rounding"),
        ("1", "shrunk to 1", "up to rounding"),
    ]
    assert contents(tmp_path) == before | {"variable": b"1"}


@pytest.mark.parametrize(
    ("mistake", "plan", "detail"),
    [
        ("ema", SHRUNK, r"ema\.\d\.(weight|bias), in step \d"),
        ("shadow", SHRUNK, r"shadow\['\d\.(weight|bias)'\], in step \d"),
        ("rate", SHRUNK, r"optimizer.param_groups\[0\]\['lr'\] \(0.005 in place of 0.01\), .*"),
        ("counter", REPLACED, r"model\.\S+, in step \d; the recovery changed the variable seen"),
    ],
    ids=["ema", "shadow", "rate", "counter"],
)
def test_a_mistake_is_named(comparison, mistake, plan, detail):
    verdict = comparison.judge(trial(plan, mistake))
    assert verdict.outcome is Outcome.DIFFERS and re.fullmatch(detail, verdict.detail), verdict


def test_nothing_runs_without_an_answer(tmp_path):
    result = drill(tmp_path, "-n 2", SCRIPT)
    assert result.returncode == 2
    assert "written as usual" in result.stdout and "answer y, or give --yes" in result.stderr
    assert not contents(tmp_path)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("pass", "ended without having called an elastic function"),
        ("{}['column']", "fails although no rank was killed: KeyError: 'column'"),
        ("import sys; sys.exit(str(sys.argv[1:]))", "['--', '-n', '', '[a,b] $HOME']"),
    ],
)
def test_a_script_that_cannot_be_drilled(tmp_path, source, message):
    (tmp_path / "train.py").write_text(source)
    result = drill(
        tmp_path, "-n 2 --yes", "-m", "train", "--", "-n", "", "[a,b] $HOME", python=sys.executable
    )
    assert result.returncode == 2 and message in result.stderr, result.stderr


@pytest.mark.parametrize(
    "flags", ["-n 1 -- python a.py", "-n 2 --steps 3 -- python a.py", "-n 2 -- ./a.sh", "-n 2"]
)
def test_bad_flags(flags):
    result = subprocess.run(["ringmend", "drill", *flags.split()], capture_output=True)
    assert result.returncode == 2 and not result.stdout


def test_training_without_an_elastic_function_is_stopped(tmp_path):
    (tmp_path / "train.py").write_text(
        "import torch\ntorch.optim.SGD([torch.ones(1)]).step()\ntorch.save(0, 'model.pt')\n"
    )
    result = drill(tmp_path, "-n 2 -y", "train.py", python=sys.executable)
    assert result.returncode == 2 and "began to train without having called" in result.stderr
    assert [*contents(tmp_path)] == ["train.py"]


def test_an_error_after_the_recovery_fails(comparison):
    verdict = comparison.judge(trial(SHRUNK, "crash-again"))
    assert verdict == (Outcome.FAILS, "KeyError: 'no such column'")


def test_a_trial_without_a_kill_is_inconclusive(comparison):
    verdict = comparison.judge(trial(SHRUNK, "short"))
    assert verdict == (Outcome.INCONCLUSIVE, "no kill happened: the training ended first")


@pytest.mark.parametrize("layer", ["dropout", "BatchNorm"])
def test_a_layer_that_depends_on_the_size_is_not_blamed_on_the_script(layer):
    undisturbed = trial(Plan(2, 5), layer)
    verdict = Comparison(undisturbed, undisturbed).judge(trial(SHRUNK, layer))
    assert verdict.outcome is Outcome.INCONCLUSIVE and verdict.detail.startswith(layer)


def test_a_little_noise_hides_nothing():
    comparison = Comparison(trial(Plan(2, 5), "jitter"), trial(Plan(2, 5), "jitter"))
    assert comparison.judge(trial(REPLACED, "jitter")) == (Outcome.SAME, "within the noise")
    assert comparison.judge(trial(SHRUNK, "jitter", "ema")).detail.startswith("ema.")


def test_noise_is_inconclusive():
    comparison = Comparison(trial(Plan(2, 5), "noise"), trial(Plan(2, 5), "noise"))
    assert comparison.judge(trial(SHRUNK, "noise")) == (
        Outcome.INCONCLUSIVE,
        "noise hides the result: undisturbed runs differ in the examples",
    )


def test_each_smaller_one_of_sizes_is_tried(tmp_path):
    result = drill(tmp_path, "-n 3 -y", SCRIPT, "sizes", "ema")
    assert result.returncode == 1, result.stdout + result.stderr
    rows = re.findall(r"^rank \d killed in step 3, (.*?)  +DIFFERS +ema\.", result.stdout, re.M)
    assert rows == ["replaced", "replaced", "shrunk to 1", "shrunk to 1"]
    assert [*contents(tmp_path)] == ["variable"]
