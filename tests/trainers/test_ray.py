"""One script on 3 workers, under Ray's own TorchTrainer on Gloo and under Ringmend's.

Run it in a network namespace, as scripts/test-trainers does, since Ray listens on every interface.
"""

import functools
import json
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

import pytest
import ray.train.collective
import ray.train.torch
import torch
from ray.core.generated import autoscaler_pb2
from ray.train.v2._internal.execution.callback import ReplicaGroupCallback, WorkerGroupCallback
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ringmend.ray

SIZE, EPOCHS, BATCHES = 3, 3, 4
ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])


@pytest.fixture(scope="module", autouse=True)
def cluster():
    """Ray only counts the GPUs, so they need not exist."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_TRAIN_HEALTH_CHECK_INTERVAL_S", "0.5")
        patch.setenv("RAY_TRAIN_PREEMPTION_POLL_INTERVAL_S", "0.2")
        patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        patch.setenv("RAY_worker_niceness", "0")  # Otherwise any other load starves the workers.
        ray.init(num_cpus=3, num_gpus=3, include_dashboard=False, object_store_memory=100 << 20)
        yield
        ray.shutdown()


def note(config, kind, value):
    line = json.dumps([kind, ray.train.get_context().get_world_rank(), os.getpid(), value])
    with open(f"{config['folder']}/notes", "a") as notes:
        notes.write(f"{line}\n")


def reach(config, point):
    """A fault is a rank, a point and an action. Each happens once."""
    rank = ray.train.get_context().get_world_rank()
    for number, (victim, where, action) in enumerate(config["faults"]):
        marker = Path(config["folder"], f"fault{number}")
        if (victim, where) != (rank, point) or marker.exists():
            continue
        marker.write_text(str(os.getpid()))
        if action == "raise":
            raise ArithmeticError("the script's own")
        if action == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if action == "kill all":
            for _ in range(600):  # Ray's own trainer loses a report that it has not yet fetched.
                if not marker.with_name("reports").exists():
                    time.sleep(0.1)
            lines = Path(config["folder"], "notes").read_text().splitlines()
            for pid in {json.loads(line)[2] for line in lines} - {os.getpid()}:
                os.kill(pid, signal.SIGKILL)
            os.kill(os.getpid(), signal.SIGKILL)
        while action == "await replacement" and not marker.with_name("replaced").exists():
            time.sleep(0.1)


def place_of_worker():
    context = ray.train.get_context()
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "NODE_RANK")
    return [
        *(context.get_local_rank(), context.get_local_world_size(), context.get_node_rank()),
        *map(os.environ.get, (*names, "ACCELERATE_TORCH_DEVICE", "CUDA_VISIBLE_DEVICES")),
        str(ray.train.torch.get_device()),
    ]


def train(config):
    rank, is_ours = ray.train.get_context().get_world_rank(), config["is_ours"]
    note(config, "place", place_of_worker())
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(SIZE * BATCHES * 2, 5), torch.randn(SIZE * BATCHES * 2, 1))
    module = nn.Sequential(nn.Linear(5, 16), nn.Tanh(), nn.Dropout(0.3), nn.Linear(16, 1))
    model = ray.train.torch.prepare_model(module)
    optimizer = torch.optim.AdamW(model.parameters(), 0.02)
    torch.manual_seed(rank)
    start = 0
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            saved = torch.load(f"{folder}/state.pt")
        module.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        start = saved["epoch"] + 1
    prepare = (ringmend.ray if is_ours else ray.train.torch).prepare_data_loader
    loader = prepare(DataLoader(data, 2, shuffle=True))
    state = {"model": model, "optimizer": optimizer}
    count = ringmend.ray.epochs(EPOCHS, loader, start=start, **state) if is_ours else None
    for epoch in count or range(start, EPOCHS):
        loader.sampler.set_epoch(epoch)
        for batch, (x, y) in enumerate(loader):
            reach(config, f"batch {epoch}.{batch}")
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(model(x), y)
            loss.backward()
            optimizer.step()
        reach(config, f"before report {epoch}")
        with tempfile.TemporaryDirectory() as folder:
            saved = {"model": module.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(saved | {"epoch": epoch}, f"{folder}/state.pt")
            checkpoint = ray.train.Checkpoint.from_directory(folder) if rank == 0 else None
            ray.train.report({"epoch": epoch, "loss": loss.item()}, checkpoint)
        reach(config, f"after report {epoch}")


class Recorder(ray.train.UserCallback):
    def __init__(self, folder):
        self.folder = folder

    def after_report(self, run_context, metrics, checkpoint):
        with open(f"{self.folder}/reports", "a") as reports:
            reports.write(json.dumps(metrics) + "\n")


class NotesReplacement(ReplicaGroupCallback, WorkerGroupCallback):
    """Without the second base class, Ray would never call it."""

    def __init__(self, folder):
        self.folder = folder

    def after_replica_group_start(self, replica_group):
        Path(self.folder, "replaced").touch()


class Run:
    def __init__(self, is_ours, faults=(), function=train, use_gpu=False):
        with tempfile.TemporaryDirectory() as folder:
            config = {"folder": folder, "is_ours": is_ours, "faults": faults}
            gloo = {} if is_ours else {"torch_config": ray.train.torch.TorchConfig("gloo")}
            result = (
                (ringmend.ray if is_ours else ray.train.torch)
                .TorchTrainer(
                    function,
                    train_loop_config=config,
                    scaling_config=ray.train.ScalingConfig(num_workers=SIZE, use_gpu=use_gpu),
                    run_config=ray.train.RunConfig(
                        storage_path=folder,
                        failure_config=ray.train.FailureConfig(len(faults)),
                        callbacks=[Recorder(folder), NotesReplacement(folder)],
                    ),
                    **gloo,
                )
                .fit()
            )
            self.notes, self.reports = read(folder, "notes"), read(folder, "reports")
            self.checkpoints = [
                (metrics, weights_of(each)) for each, metrics in result.best_checkpoints or []
            ]
            assert len([*Path(folder).glob("fault*")]) == len(faults)

    def noted(self, kind):
        """For each rank, the different values."""
        pairs = {(rank, json.dumps(value)) for each, rank, _, value in self.notes if each == kind}
        return [(rank, json.loads(value)) for rank, value in sorted(pairs)]

    def processes(self):
        return len({pid for _, _, pid, _ in self.notes})


def read(folder, name):
    path = Path(folder, name)
    return [*map(json.loads, path.read_text().splitlines())] if path.exists() else []


def weights_of(checkpoint):
    weights = torch.load(f"{checkpoint.path}/state.pt")["model"].values()
    return torch.cat([x.flatten() for x in weights]).tolist()


undisturbed = functools.cache(Run)


def assert_alike(run, expected):
    assert [each[0]["epoch"] for each in run.reports] == [*range(EPOCHS)]
    torch.testing.assert_close(run.reports, expected.reports, atol=1e-5, rtol=0)
    torch.testing.assert_close(run.checkpoints, expected.checkpoints, atol=1e-5, rtol=0)
    assert len(run.checkpoints) == EPOCHS
    assert run.noted("place") == expected.noted("place")


def test_without_faults_it_trains_as_on_gloo():
    assert_alike(undisturbed(True), undisturbed(False))
    assert [place[0] for _, place in undisturbed(True).noted("place")] == [*range(SIZE)]


FAULTS = {
    "in mid-epoch": [(0, "batch 1.2", "kill"), (2, "batch 2.1", "kill")],
    "around reports": [
        # Rank 1 is replaced before rank 0 reports. Later a report is made a second time.
        (1, "before report 0", "kill"),
        (0, "before report 0", "await replacement"),
        (0, "after report 1", "kill"),
    ],
}


@pytest.mark.parametrize("when", FAULTS)
def test_kills_change_no_report_and_no_checkpoint(when):
    run, expected = Run(True, FAULTS[when]), undisturbed(True)
    assert (run.reports, run.checkpoints) == (expected.reports, expected.checkpoints)
    assert run.noted("place") == expected.noted("place")
    assert run.processes() == SIZE + 2


def test_a_job_that_is_killed_whole_resumes_from_rays_checkpoint_as_on_gloo():
    faults = [(1, "batch 1.2", "kill all")]
    run = Run(True, faults)
    assert_alike(run, Run(False, faults))
    assert run.processes() == 2 * SIZE


def test_datasets_are_refused_with_the_remedy():
    with pytest.raises(ValueError, match=r"skipped and repeated\. Read the data with a DataLoader"):
        ringmend.ray.TorchTrainer(train, datasets={"train": lambda: ray.data.range(6)})


def test_relaxed_collectives_are_refused():
    failures = ray.train.FailureConfig(relax_collectives_on_preemption=True)
    with pytest.raises(ValueError, match="relax_collectives_on_preemption cannot be used"):
        ringmend.ray.TorchTrainer(train, run_config=ray.train.RunConfig(failure_config=failures))


def note_place(config):
    note(config, "place", place_of_worker())
    for point in ("first", "second", "third"):
        ray.train.collective.barrier()
        reach(config, point)
    ray.train.collective.barrier()


def test_replacements_have_their_gpus_and_an_exception_restarts_all_workers():
    faults = [(1, "first", "raise"), (2, "second", "kill"), (0, "third", "kill")]
    run = Run(True, faults, note_place, use_gpu=True)
    assert run.processes() == 2 * SIZE + 2
    assert run.noted("place") == [
        (n, [n, 3, 0, str(n), "3", str(n), "3", "0", f"cuda:{n}", "0,1,2", f"cuda:{n}"])
        for n in range(SIZE)
    ]


def await_notice(config):
    note_place(config)
    if ray.train.get_context().get_world_rank() == 0:
        reason = autoscaler_pb2.DrainNodeReason.DRAIN_NODE_REASON_PREEMPTION
        node, deadline = ray.get_runtime_context().get_node_id(), int(time.time() + 600) * 1000
        ray._private.worker.global_worker.gcs_client.drain_node(node, reason, "a test", deadline)
    for _ in range(300):
        if notice := ray.train.get_preemption_info():
            note(config, "notice", notice.preempted_ranks)
            break
        time.sleep(0.1)


def test_a_replacement_gets_notice_of_a_preemption():
    """It comes last, since it drains the only node. Ray tells all ranks what rank 0 has heard."""
    run = Run(True, [(0, "first", "kill")], await_notice)
    assert run.noted("notice") == [(rank, [*range(SIZE)]) for rank in range(SIZE)]
