"""TRL's trainers, for a script that outlives its workers. See docs/trainers.md."""

import trl

from ringmend.transformers import Trainer, elastic

__all__ = ["DPOTrainer", "GRPOTrainer", "SFTTrainer", "elastic"]


class SFTTrainer(Trainer, trl.SFTTrainer):
    """TRL's trainer of that name."""


class DPOTrainer(Trainer, trl.DPOTrainer):
    """TRL's trainer of that name."""


class GRPOTrainer(Trainer, trl.GRPOTrainer):
    """TRL's trainer of that name."""
