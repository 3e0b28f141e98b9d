import lightning
import task
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = task.Model()

    def training_step(self, batch):
        return self.model(**batch)["loss"]

    def validation_step(self, batch):
        self.log("held_out", self.model(**batch)["loss"], sync_dist=True)

    def on_train_epoch_end(self):
        if self.trainer.is_global_zero:
            task.record(
                epoch=self.current_epoch, evaluated="held_out" in self.trainer.callback_metrics
            )

    def configure_optimizers(self):
        optimizer = task.optimizer_of(self)
        return [optimizer], [task.scheduler_of(optimizer)]


def main():
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=4,
        strategy=DDPStrategy(),
        max_epochs=task.EPOCHS,
        default_root_dir=task.output(),
        callbacks=ModelCheckpoint(task.output() / "final", "last"),
        enable_progress_bar=False,
    )
    loader = DataLoader(task.load_data(), task.BATCH, shuffle=True)
    trainer.fit(Module(), loader, DataLoader(task.load_data(5), task.BATCH))


main()
