import task
from lightning import Fabric
from torch.utils.data import DataLoader


def main():
    fabric = Fabric(accelerator="cpu", devices=4, strategy="ddp")
    fabric.launch()
    model = task.Model()
    optimizer = task.optimizer_of(model)
    scheduler = task.scheduler_of(optimizer)
    model, optimizer = fabric.setup(model, optimizer)
    loader = fabric.setup_dataloaders(DataLoader(task.load_data(), task.BATCH, shuffle=True))
    for _ in range(task.EPOCHS):
        for batch in loader:
            optimizer.zero_grad()
            fabric.backward(model(**batch)["loss"])
            optimizer.step()
            scheduler.step()
    fabric.save(task.output() / "final/last.ckpt", {"state_dict": model})


main()
