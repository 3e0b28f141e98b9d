import os

import task
import torch
from accelerate import Accelerator
from accelerate.utils import FullyShardedDataParallelPlugin
from torch.utils.data import DataLoader


def main():
    plugin = FullyShardedDataParallelPlugin(2) if os.environ.get("TASK_FSDP") else None
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2, fsdp_plugin=plugin)
    model = task.Model()
    optimizer = task.optimizer_of(model)
    model, optimizer, loader, held_out, scheduler = accelerator.prepare(
        model,
        optimizer,
        DataLoader(task.load_data(), task.BATCH, shuffle=True),
        DataLoader(task.load_data(5), task.BATCH),
        task.scheduler_of(optimizer),
    )
    for epoch in range(task.EPOCHS):
        model.train()
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch)["loss"])
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        model.eval()
        with torch.no_grad():
            logits = [accelerator.gather_for_metrics(model(**x)["logits"]) for x in held_out]
        if accelerator.is_main_process:
            task.record(epoch=epoch, evaluated=len(torch.cat(logits)))
    accelerator.save_model(model, task.output() / "final")


main()
