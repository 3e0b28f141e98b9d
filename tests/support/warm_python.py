"""A `python` whose scripts run in forks of one interpreter, which has made their imports.

The command hands its arguments, variables and streams to that server. It ends as the fork does, and
the fork dies with it.
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Iterator
from pathlib import Path

_COMMAND = """#!{python} -S
import json, os, socket, sys
if sys.argv[1].startswith("-"):
    os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
server.connect(os.path.join(os.path.dirname(__file__), "socket"))
request = json.dumps([sys.argv[1:], dict(os.environ), os.getcwd()])
socket.send_fds(server, [request.encode()], [0, 1, 2])
os._exit(int(server.recv(8) or os.kill(os.getpid(), 9)))
"""


@contextlib.contextmanager
def warm_python(*modules: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="warm-") as folder:
        command = Path(folder, "python")
        command.write_text(_COMMAND.format(python=sys.executable))
        command.chmod(0o700)
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(f"{folder}/socket")
            listener.listen()
            serve = "from support.warm_python import serve; serve()"
            path = f"{Path(__file__).parents[1]}:{os.environ.get('PYTHONPATH', '')}"
            server = subprocess.Popen(
                [sys.executable, "-u", "-c", serve, *modules],
                stdin=listener.fileno(),
                env={**os.environ, "PYTHONPATH": path},
            )
        try:
            yield command
        finally:
            server.kill()
            server.wait()


def serve() -> None:
    listener = socket.socket(fileno=os.dup(0))
    for name in sys.argv[1:]:
        importlib.import_module(name)
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        with listener.accept()[0] as connection:
            if not os.fork():
                listener.close()
                connection.send(str(_run(connection)).encode())
                os._exit(0)


def _run(connection: socket.socket) -> int:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    request, streams, _, _ = socket.recv_fds(connection, 1 << 20, 3)
    sys.argv, variables, folder = json.loads(request)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.environ.clear()
    os.environ.update(variables)
    os.chdir(folder)
    sys.path[0] = os.path.dirname(os.path.realpath(sys.argv[0]))

    def die_with_command() -> None:
        with contextlib.suppress(OSError):
            connection.recv(1)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=die_with_command, daemon=True).start()
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as error:
        return error.code if isinstance(error.code, int) else int(error.code is not None)
    except BaseException:
        traceback.print_exc()
        return 1
    return 0
