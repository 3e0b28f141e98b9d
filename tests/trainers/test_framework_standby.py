"""A standby can import the real frameworks, which then have the lost rank's number."""

import subprocess
import sys

SCRIPT = """
import os, signal, time
os.environ["TOKENIZERS_PARALLELISM"] = "false"
import lightning, torch, torchmetrics
from transformers import BertModel, Trainer
import ringmend.torch

group = ringmend.init()
is_new = group.sync({}).admitted
if is_new:
    users = lightning.pytorch.utilities, torchmetrics.utilities.prints
    print("ranks:", [each.rank_zero_only.rank for each in users])
while True:
    group.all_reduce(is_replaced := bytearray([is_new]), op="max")
    if is_replaced[0]:
        break
    if group.rank == 1 and os.path.exists("kill"):
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(0.1)
    group.sync({})
"""


def test_a_standby_replaces_a_rank(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    run = ["timeout", "600", "ringmend", "run", "-n", "2", "--on-failure", "continue"]
    output = ""
    with subprocess.Popen(
        [*run, "--respawn", "1", "--", sys.executable, "train.py"],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as job:
        for line in job.stdout:
            output += line
            if line.startswith("ringmend run:") and "standby" in line:
                (tmp_path / "kill").touch()
    assert job.returncode == 0, output
    assert "the standby is now rank 1" in output, output
    assert "[1] ranks: [1, 1]" in output, output
