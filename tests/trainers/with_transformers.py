import os

import task
import transformers
from transformers import Trainer


def main():
    sharded = {"fsdp": True, "fsdp_config": {"version": 2}} if os.environ.get("TASK_FSDP") else {}
    args = transformers.TrainingArguments(
        task.output(),
        use_cpu=True,
        num_train_epochs=task.EPOCHS,
        per_device_train_batch_size=task.BATCH,
        optim="sgd",
        learning_rate=task.RATE,
        logging_steps=1,
        eval_strategy="epoch",
        save_strategy="epoch",
        metric_for_best_model="loss",
        disable_tqdm=True,
        **sharded,
    )
    trainer = Trainer(
        task.Model(),
        args,
        train_dataset=task.load_data(),
        eval_dataset=task.load_data(5),
        callbacks=[transformers.EarlyStoppingCallback(5)],
    )
    trainer.train()
    trainer.save_model(task.output() / "final")
    if trainer.is_world_process_zero():
        task.record(history=trainer.state.log_history)


main()
