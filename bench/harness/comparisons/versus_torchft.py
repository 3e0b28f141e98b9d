"""Ringmend's Replica beside torchft: the time of a step, and from a kill to the next step."""

import subprocess
import sys
from pathlib import Path

from support.processes import BIN, JobError

PACKAGES = BIN.parent / "torchft"
# torchft is installed without its dependencies, since torch is one. It fails to import with later
# versions of OpenTelemetry.
INSTALLS = (
    ["--no-deps", "torchft==0.2.0"],
    ["opentelemetry-sdk==1.39.*", "opentelemetry-exporter-otlp-proto-http==1.39.*"],
)


def install(folder: Path) -> None:
    """Into a folder of its own, so that the Python environment stays as it is."""
    done = folder / "installed"
    if done.exists():
        return
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--upgrade", "--target", str(folder)]
    if any(subprocess.call([*pip, *packages], stdout=sys.stderr) for packages in INSTALLS):
        raise JobError("torchft could not be installed")
    done.touch()


def check_torchft(rounds: int, seconds: int) -> None:
    """Replica beside torchft on 4 ranks: a step without faults, and from SIGKILL to the next."""
    install(PACKAGES)
    # torchft listens on every interface, so it runs in a network namespace that has only loopback.
    isolated = ["unshare", "--map-root-user", "--net", "--uts"]
    program = [
        sys.executable,
        "-m",
        "harness.comparisons.training_ranks",
        PACKAGES,
        rounds,
        seconds,
    ]
    if subprocess.call([*isolated, *map(str, program)]) != 0:
        raise JobError("the comparison with torchft failed")
