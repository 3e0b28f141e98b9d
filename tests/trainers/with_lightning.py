import lightning
import task
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = task.Model()

    def on_train_epoch_start(self):
        self.batches_of_epoch = 0

    def training_step(self, batch):
        self.batches_of_epoch += 1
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
        steps = self.trainer.estimated_stepping_batches
        by_step = torch.optim.lr_scheduler.LinearLR(optimizer, total_iters=steps)
        return [optimizer], [
            task.scheduler_of(optimizer),
            {"scheduler": by_step, "interval": "step"},
        ]


def main():
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=4,
        strategy=DDPStrategy(),
        max_epochs=task.EPOCHS,
        default_root_dir=task.output(),
        callbacks=ModelCheckpoint(monitor="held_out", save_top_k=-1),
        enable_progress_bar=False,
    )
    loader = DataLoader(task.load_data(), task.BATCH, shuffle=True)
    trainer.fit(Module(), loader, DataLoader(task.load_data(5), task.BATCH))
    trainer.save_checkpoint(task.output() / "final/last.ckpt")
    if trainer.is_global_zero:
        task.record(epoch=-1, evaluated=len(trainer.checkpoint_callback.best_k_models))


main()
