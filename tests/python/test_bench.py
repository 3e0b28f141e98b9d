"""The benchmarks run, and report fairly. Nothing here judges a speed."""

import ast
import graphlib
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
from harness.compare import ON_GPU
from harness.report import TITLES, Sample, print_fastest_mpi, print_tables, tabulate
from harness.sweep import Cell

BENCH = Path(__file__).resolve().parents[2] / "bench"


def run_harness(module, arguments):
    path = os.pathsep.join([str(BENCH), os.environ["PYTHONPATH"]])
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


def imported_names(path):
    """The dotted names that a harness module imports anywhere, also inside functions."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), "harness")
            yield module
            yield from (f"{module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            yield ast.literal_eval(node.args[0])


def import_order(folder):
    """Raises a CycleError that names the modules of a cycle, if there is one."""
    graph = {f"harness.{path.stem}": set(imported_names(path)) for path in folder.glob("*.py")}
    return list(graphlib.TopologicalSorter(graph).static_order())


def test_the_harness_has_no_import_cycle():
    order = import_order(BENCH / "harness")
    assert order.index("harness.torch_ranks") < order.index("harness.implementations")


@pytest.mark.parametrize(
    "statement",
    [
        "import harness.a",
        "from harness import a",
        "from harness.a import name",
        "from . import a",
        "importlib.import_module('harness.a')",
    ],
)
def test_a_cycle_through_a_lazy_import_is_found(tmp_path, statement):
    (tmp_path / "a.py").write_text("import harness.b")
    (tmp_path / "b.py").write_text(f"def lazy():\n    {statement}")
    with pytest.raises(graphlib.CycleError, match=r"harness\.b"):
        import_order(tmp_path)
