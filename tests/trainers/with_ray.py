import os
import tempfile

import ray.train.torch
import task
import torch
from ray.train.torch import TorchTrainer, prepare_data_loader
from torch.utils.data import DataLoader


def train():
    model = ray.train.torch.prepare_model(task.Model())
    optimizer = task.optimizer_of(model)
    loader = prepare_data_loader(DataLoader(task.load_data(), task.BATCH, shuffle=True))
    for epoch in range(task.EPOCHS):
        loader.sampler.set_epoch(epoch)
        for batch in loader:
            optimizer.zero_grad()
            loss = model(**batch)["loss"]
            loss.backward()
            optimizer.step()
        task.work_alone()
        with tempfile.TemporaryDirectory() as folder:
            checkpoint = None
            if ray.train.get_context().get_world_rank() == 0:
                torch.save({"state_dict": model.module.state_dict()}, f"{folder}/last.ckpt")
                checkpoint = ray.train.Checkpoint.from_directory(folder)
            ray.train.report({"loss": loss.item()}, checkpoint)


ray.init(num_cpus=4, include_dashboard=False, object_store_memory=100 << 20)
trainer = TorchTrainer(
    train,
    scaling_config=ray.train.ScalingConfig(num_workers=4),
    run_config=ray.train.RunConfig(
        storage_path=os.fspath(task.output()), failure_config=ray.train.FailureConfig(1)
    ),
)
trainer.fit().checkpoint.to_directory(task.output() / "final")
