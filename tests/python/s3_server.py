"""A MinIO server on loopback, which scripts/setup installs."""

import contextlib
import os
import secrets
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

from jobs import PATIENCE
from support.processes import DIES_WITH_PARENT

MINIO = Path(sys.prefix).with_name("s3") / "bin" / "minio"


class S3Server:
    """`variables` are what a client needs. It has a bucket called "bucket"."""

    def __init__(self, folder, port):
        self._folder, self._address = folder, f"127.0.0.1:{port}"
        (folder / "bucket").mkdir(parents=True)
        self.variables = {
            "AWS_ENDPOINT_URL": f"http://{self._address}",
            "AWS_ACCESS_KEY_ID": "tests",
            "AWS_SECRET_ACCESS_KEY": secrets.token_hex(16),
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_MAX_ATTEMPTS": "1",
            "no_proxy": "127.0.0.1",
        }

    def start(self):
        variables = {
            "MINIO_ROOT_USER": self.variables["AWS_ACCESS_KEY_ID"],
            "MINIO_ROOT_PASSWORD": self.variables["AWS_SECRET_ACCESS_KEY"],
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "HOME": str(self._folder.parent),
        }
        command = [MINIO, "server", "--quiet", "--address", self._address, self._folder]
        self._process = subprocess.Popen([*DIES_WITH_PARENT, *command], env=os.environ | variables)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        deadline = time.monotonic() + PATIENCE
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                opener.open(f"http://{self._address}/minio/health/cluster", timeout=5).close()
                return
            time.sleep(0.05)
        raise AssertionError("MinIO did not start")

    def stop(self):
        self._process.kill()
        self._process.wait()
