"""The benchmarks run, and report fairly. Nothing here judges a speed."""

import os
import subprocess
import sys
from pathlib import Path

from harness.compare import ON_GPU
from harness.comparisons.report import TITLES, Sample, print_fastest_mpi, print_tables, tabulate
from harness.comparisons.sweep import Cell

BENCH = Path(__file__).resolve().parents[2] / "bench"


def run_harness(module, arguments):
    path = os.pathsep.join([str(BENCH), str(BENCH.with_name("tests")), os.environ["PYTHONPATH"]])
    return subprocess.run(
        [sys.executable, "-m", f"harness.{module}", *arguments.split()],
        env={**os.environ, "PYTHONPATH": path, "OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        text=True,
        timeout=300,
        check=True,
    ).stdout


def test_a_baseline_is_shown_at_its_best_median_and_a_loss_is_shown(capsys):
    rounds = {
        ("shm", "default"): [4, 40, 4],
        ("mpi-shm", "default"): [8, 1, 8],
        ("mpi-shm", "tuned"): [2, 2, 90],
    }
    cell = Cell(2, "all-reduce", "float32", 8)
    samples = [Sample("", *key, cell, time) for key in rounds for time in rounds[key]]
    print_tables(tabulate(samples))
    print_fastest_mpi(samples)
    table = " ".join(capsys.readouterr().out.split())
    assert "8 B: tuned |" in table
    assert "| `shm` / MPI shm, best | *0.50x* |" in table
    assert "| `shm` / MPI shm, default | 2.00x |" in table


def test_compare_times_every_implementation_and_reads_back_what_it_saved(tmp_path):
    saved, plot = tmp_path / "samples", tmp_path / "plot.png"
    table = run_harness(
        "compare", f"two-ranks --sizes 1K --rounds 1 --seconds 0.001 --save {saved}"
    )
    for name in TITLES.keys() - ON_GPU:
        assert f"| {TITLES[name]} " in table
    assert run_harness("compare", f"--load {saved} --plot {plot}") == table
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_check_runs_jobs_on_every_path():
    assert run_harness("check", "memory --size 1M").count(", daemons ") == 3
