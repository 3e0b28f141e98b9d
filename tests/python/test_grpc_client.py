"""A stock grpcio client, with code generated from proto/ and without the ringmend package."""

import sys
from concurrent.futures import ThreadPoolExecutor

from jobs import ROOT, job_environments, run_command


def test_all_reduce_through_daemons(tmp_path, monkeypatch):
    outputs = [f"--python_out={tmp_path}", f"--grpc_python_out={tmp_path}"]
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I", ROOT / "proto/ringmend/v1"]
    assert run_command(*protoc, *outputs, "collectives.proto").returncode == 0
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("RINGMEND_TOKEN", "a long enough secret")

    def client(address):
        result = run_command(sys.executable, ROOT / "examples/grpc_client.py", address)
        return result.returncode, result.stdout

    with job_environments(3, daemons=True) as environments, ThreadPoolExecutor(3) as pool:
        results = list(pool.map(client, environments[0]["RINGMEND_PEERS"].split(",")))
    assert results == [(0, f"rank {r}: (3.0, 6.0, 3.0) from ranks [0, 1, 2]\n") for r in range(3)]
