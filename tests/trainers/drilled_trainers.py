"""The scripts that test_drill_trainers.py drills. Each saves, resumes and reports, into `real`.

The arguments are a framework, and then "ema" for an average that is not registered.
"""

import copy
import os
import sys
from pathlib import Path

import accelerate
import lightning
import torch
import transformers
from lightning.pytorch.callbacks import LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader

import ringmend.accelerate
import ringmend.lightning
import ringmend.transformers

FOLDER, IS_DRILL = Path("real"), "RINGMEND_DRILL" in os.environ
DATA = [{"x": x} for x in torch.randn(24, 5, generator=torch.Generator().manual_seed(0))]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 1))

    def forward(self, x):
        return {"loss": (self.layers(x[:, :4]) - x[:, 4:]).square().mean()}


def averaged(model):
    if "ema" not in sys.argv:
        return model
    ema = copy.deepcopy(model)

    def update(*_):
        for target, parameter in zip(ema.parameters(), model.parameters(), strict=True):
            target.data.lerp_(parameter.detach(), 0.1)

    model.register_forward_hook(update)
    return model


@ringmend.transformers.elastic(sizes=[1, 2])
def with_transformers():
    args = transformers.TrainingArguments(
        str(FOLDER),
        use_cpu=True,
        num_train_epochs=2,
        per_device_train_batch_size=4,
        learning_rate=0.01,
        save_steps=1,
        save_total_limit=1,
        report_to="tensorboard",
        push_to_hub=IS_DRILL,  # The test is offline, so an upload would raise.
    )
    trainer = ringmend.transformers.Trainer(averaged(Model()), args, train_dataset=DATA)
    trainer.train(resume_from_checkpoint=any(FOLDER.glob("checkpoint-*")))
    torch.save(trainer.model.state_dict(), FOLDER / f"final-{os.getpid()}")


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = averaged(Model())

    def training_step(self, batch):
        return self.model(**batch)["loss"]

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


@ringmend.lightning.elastic(sizes=[1, 2])
def with_lightning():
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=ringmend.lightning.RingmendStrategy(),
        max_epochs=2,
        logger=CSVLogger(FOLDER),
        log_every_n_steps=1,
        callbacks=[
            ModelCheckpoint(FOLDER, every_n_train_steps=1, save_last="link"),
            LearningRateMonitor(),
        ],
    )
    trainer.fit(Module(), DataLoader(DATA, 4, shuffle=True), ckpt_path="last")
    torch.save(trainer.model.state_dict(), FOLDER / f"final-{os.getpid()}")


@ringmend.accelerate.elastic
def with_accelerate():
    project = accelerate.utils.ProjectConfiguration(
        str(FOLDER), automatic_checkpoint_naming=True, total_limit=1
    )
    accelerator = ringmend.accelerate.Accelerator(
        cpu=True, project_config=project, log_with="tensorboard"
    )
    accelerator.init_trackers("logs")
    accelerate.utils.set_seed(0)
    model = averaged(Model())
    model, optimizer, loader = accelerator.prepare(
        model, torch.optim.Adam(model.parameters(), 0.01), DataLoader(DATA, 4, shuffle=True)
    )
    if (FOLDER / "checkpoints").exists():
        accelerator.load_state()
    for epoch in accelerator.epochs(5):
        for batch in loader:
            optimizer.zero_grad()
            accelerator.backward(model(**batch)["loss"])
            optimizer.step()
        accelerator.log({"epoch": epoch}, epoch)
        accelerator.save_state()
        accelerator.save_model(model, FOLDER / "model")
        if epoch == 1:
            break
    torch.save(model.state_dict(), FOLDER / f"final-{os.getpid()}")


@ringmend.lightning.elastic
def with_fabric():
    fabric = ringmend.lightning.Fabric(accelerator="cpu", devices=2, loggers=CSVLogger(FOLDER))
    fabric.launch()
    model = averaged(Model())
    model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters(), 0.01))
    loader = fabric.setup_dataloaders(DataLoader(DATA, 4, shuffle=True))
    state = {"model": model, "optimizer": optimizer}
    if (FOLDER / "last.ckpt").exists():
        fabric.load(FOLDER / "last.ckpt", state)
    for epoch in fabric.epochs(2):
        for batch in loader:
            optimizer.zero_grad()
            fabric.backward(model(**batch)["loss"])
            optimizer.step()
        fabric.log("epoch", epoch)
        fabric.logger.save()
        fabric.save(FOLDER / "last.ckpt", state)
    torch.save(model.state_dict(), FOLDER / f"final-{os.getpid()}")


globals()[f"with_{sys.argv[1]}"]()
