"""Nothing that a release offered is dropped. Additions are free.

Each function in READERS describes one kind of interface as lines of text, by inspecting the built
product. tests/surface/KIND.txt holds the lines of all releases, and each must still be there.
tests/surface/headers.cc does the same for the C++ headers.

As a program, this file adds the current build's lines to those lists.
"""

import ast
import contextlib
import functools
import importlib
import importlib.util
import inspect
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path
from unittest import mock

import conftest  # noqa: F401  Puts the build on PATH when this file is run as a program.
import pytest
import torch
from google.protobuf import descriptor_pb2
from jobs import PATIENCE, ROOT, free_port, job_environments, run_processes, run_ranks

import ringmend
import ringmend.torch

LISTS = Path(__file__).parents[1] / "surface"
SPECIAL_METHODS = ("__init__", "__enter__", "__exit__")


def output_of(*command):
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert result.returncode == 0, result.stderr
    return result.stdout


def describe_function(name, function):
    """A parameter gets a line for each way to pass it, and for its default."""
    yield f"{name}()"
    if not inspect.isfunction(function):
        return  # Native methods have no signature to inspect.
    required = []
    for position, each in enumerate(inspect.signature(function).parameters.values()):
        if each.name == "self":
            continue
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"{name}() takes {each.kind.description} arguments"
            continue
        if each.kind != each.KEYWORD_ONLY:
            yield f"{name}({each.name}) at position {position}"
        if each.kind != each.POSITIONAL_ONLY:
            yield f"{name}({each.name}) by keyword"
        if each.default is each.empty:
            required.append(each.name)
        elif inspect.isfunction(each.default):
            yield f"{name}({each.name}) has a default"
        else:
            yield f"{name}({each.name}) defaults to {each.default!r}"
    # A new parameter without a default would break every existing call.
    yield f"{name}() requires: {', '.join(required) or 'nothing'}"


def describe_class(name, cls):
    yield f"{name} is a class"
    members = {key for key in dir(cls) if not key.startswith("_") or key in SPECIAL_METHODS}
    if issubclass(cls, Exception):
        members -= set(dir(Exception))
        for base in cls.__mro__[1:]:
            if not base.__name__.startswith("_"):
                yield f"{name} derives from {base.__module__}.{base.__name__}"
        yield from (f"{name}.{key} is an attribute" for key in vars(cls("message")))
        yield from describe_function(f"{name}.__init__", cls.__init__)
    elif cls in (ringmend.Group, ringmend.Outcome, ringmend.Work, ringmend.torch.ElasticJob):
        members.remove("__init__")  # Only the library constructs these.
    for key in members:
        if callable(member := getattr(cls, key)):
            yield from describe_function(f"{name}.{key}", member)
        else:
            yield f"{name}.{key} is an attribute"


def replica_attributes(group):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    replica = ringmend.torch.Replica(model, optimizer, group=group)
    return [key for key in vars(replica) if not key.startswith("_")]


def describe_module(name):
    module = importlib.import_module(name)
    for key in module.__all__:
        value = getattr(module, key)
        describe = describe_class if inspect.isclass(value) else describe_function
        yield from describe(f"{name}.{key}", value)


def describe_trainer_module(name):
    """Only the names, from the source, since this environment does not have the frameworks."""
    source = Path(importlib.util.find_spec(f"ringmend.{name}").origin).read_text()
    (names,) = re.findall(r"^__all__ = (\[.*?\])", source, re.MULTILINE | re.DOTALL)
    return (f"ringmend.{name}.{key} is exported" for key in ast.literal_eval(names))


def read_python():
    for key in run_ranks(replica_attributes, size=1)[0]:
        yield f"ringmend.torch.Replica.{key} is an attribute"
    yield f"ringmend.__version__ is a {type(ringmend.__version__).__name__}"
    yield from describe_module("ringmend")
    yield from describe_module("ringmend.torch")
    # JAX is imported in a child, because this process forks.
    yield from run_processes(lambda _: list(describe_module("ringmend.jax")), [{}])[0]
    for name in ("accelerate", "lightning", "ray", "transformers", "trl"):
        yield from describe_trainer_module(name)


def read_flags(*command):
    command = command or ("ringmend",)
    text = output_of(*command, "--help").partition("\nExamples:")[0]
    name = " ".join(command)
    yield name
    # An entry is indented by two spaces: "-b,--min-bytes SIZE", "COMMAND ..." or "run".
    for entry, value in re.findall(r"^  (\S+)(?: (?!Needs:|Excludes:)(\S+))?", text, re.MULTILINE):
        if entry.islower() and not entry.startswith("-"):
            yield from read_flags(*command, entry)
        else:
            yield from (f"{name} {flag}{' VALUE' * bool(value)}" for flag in entry.split(","))


def variables_that_change_the_error(names):
    def error_of(variables):
        # With peers but no rank, init parses the settings and fails before it opens a socket.
        environment = mock.patch.dict(os.environ, {"RINGMEND_PEERS": "127.0.0.1:1"} | variables)
        with environment, pytest.raises((ValueError, ringmend.Error)) as caught:
            ringmend.init()
        return str(caught.value)

    return [name for name in names if error_of({name: "/dev/null/\x01"}) != error_of({})]


def fail_a_call(group):
    with pytest.raises(ringmend.MismatchError):
        group.all_reduce(bytearray(1 + group.rank))


def read_variables():
    """Each variable that has an effect when it is set."""
    flags = [line.split()[2] for line in read_flags("ringmend", "worker") if " --" in line]
    settings = [flag.removeprefix("--").replace("-", "_").upper() for flag in flags]
    names = [f"RINGMEND_{name}" for name in (*settings, "TOKEN", "WORKER")]
    yield from run_processes(lambda _: variables_that_change_the_error(names), [{}])[0]
    # No value of this one is invalid, so look for the trace that a failed call leaves.
    with tempfile.TemporaryDirectory() as folder:
        run_ranks(fail_a_call, size=2, trace_dir=folder)
        if os.listdir(folder):
            yield "RINGMEND_TRACE_DIR"


def read_trainer_variables():
    for hosting, flags in (("daemons", []), ("embedded", ["--embedded"])):
        command = ["ringmend", "run", "-n", "2", *flags, "--", "env"]
        # In an empty environment, all that a trainer has was set by the launcher.
        output = output_of("env", "-i", f"PATH={os.environ['PATH']}", *command)
        names = set(re.findall(r"^\[1\] (\w+)=", output, re.MULTILINE))
        names -= {"PATH", "RINGMEND_LAUNCHER"}  # The second is for the library alone.
        yield from (f"{hosting}: {name}" for name in names)


def describe_types(scope, messages, enums):
    field_proto = descriptor_pb2.FieldDescriptorProto
    for enum in enums:
        yield from (f"enum {scope}.{enum.name}: {each.name} = {each.number}" for each in enum.value)
    for message in messages:
        name = f"{scope}.{message.name}"
        yield f"message {name}"
        for field in message.field:
            label = "repeated " if field.label == field_proto.LABEL_REPEATED else ""
            if field.HasField("oneof_index"):
                oneof = message.oneof_decl[field.oneof_index].name
                label = "optional " if field.proto3_optional else f"oneof {oneof} "
            kind = field_proto.Type.Name(field.type).removeprefix("TYPE_").lower()
            yield f"message {name}: {label}{field.type_name or kind} {field.name} = {field.number}"
        yield from describe_types(name, message.nested_type, message.enum_type)


def read_proto():
    with tempfile.NamedTemporaryFile() as compiled:
        protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I", ROOT / "proto"]
        output_of(*protoc, "-o", compiled.name, "ringmend/v1/collectives.proto")
        (file,) = descriptor_pb2.FileDescriptorSet.FromString(compiled.read()).file
    for service in file.service:
        for method in service.method:
            request = "stream " * method.client_streaming + method.input_type
            response = "stream " * method.server_streaming + method.output_type
            yield f"rpc {file.package}.{service.name}.{method.name}({request}) returns ({response})"
    yield from describe_types(file.package, file.message_type, file.enum_type)


@functools.cache
def observe_worker():
    """The metrics page and the status of rank 0, in a job of two that has made a call."""
    with contextlib.ExitStack() as stack:
        first, second = stack.enter_context(job_environments(2))
        address = f"127.0.0.1:{stack.enter_context(free_port())}"
        for variables in (first | {"RINGMEND_METRICS": address}, second):
            # Rank 1 is late, so that rank 0 sleeps on their link and has a wait to report.
            script = (
                "import ringmend, sys, time\n"
                "group = ringmend.init()\n"
                "for _ in range(3): time.sleep(0.05 * group.rank); group.barrier()\n"
                "print(flush=True); sys.stdin.read()"
            )
            streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            rank = subprocess.Popen(
                [sys.executable, "-c", script], env=os.environ | variables, **streams
            )
            stack.enter_context(rank)
            stack.callback(rank.kill)
        assert rank.stdout.readline() == b"\n"
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        deadline = time.monotonic() + 20
        while True:  # A peer's round trip appears with the answer to the first probe.
            with opener.open(f"http://{address}/metrics", timeout=PATIENCE) as response:
                metrics = response.read().decode()
            if "round_trip_seconds{" in metrics or time.monotonic() > deadline:
                break
            time.sleep(0.05)
        status = output_of("ringmend", "status", "--json", "--peers", first["RINGMEND_PEERS"])
    return metrics, json.loads(status)


def read_metrics():
    for line in observe_worker()[0].splitlines():
        if line.startswith("# TYPE ringmend_"):
            yield "{} is a {}".format(*line.split()[2:])
        elif line.startswith("ringmend_"):
            name = re.match(r"\w+", line)[0]
            yield name
            for label, value in re.findall(r'(\w+)="([^"]*)"', line):
                yield f"{name} has label {label}"
                if label == "verb":
                    yield f"{name} has label {label}={value}"


def describe_json(path, value):
    yield path
    if isinstance(value, dict):
        for key, child in value.items():
            yield from describe_json(f"{path}.{key}", child)
    elif isinstance(value, list):
        for child in value:
            if isinstance(child, dict):
                yield from describe_json(f"{path}[]", child)


def read_status():
    return describe_json("status", observe_worker()[1])


READERS = {
    "python": read_python,
    "flags": read_flags,
    "variables": read_variables,
    "trainer_variables": read_trainer_variables,
    "proto": read_proto,
    "metrics": read_metrics,
    "status": read_status,
}


def released(kind):
    return set((LISTS / f"{kind}.txt").read_text().splitlines())


@pytest.mark.parametrize("kind", READERS)
def test_nothing_released_is_dropped(kind):
    assert released(kind)
    dropped = sorted(released(kind) - set(READERS[kind]()))
    assert not dropped, f"these lines of tests/surface/{kind}.txt no longer hold:\n" + "\n".join(
        dropped
    )


if __name__ == "__main__":
    for kind, read in READERS.items():
        path = LISTS / f"{kind}.txt"
        path.touch()
        path.write_text("".join(f"{line}\n" for line in sorted(released(kind) | set(read()))))
