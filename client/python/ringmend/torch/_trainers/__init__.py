"""What the modules for Transformers, Accelerate, Lightning and Ray Train share.

Those frameworks fix the batch of one rank, so their global batch and the length of their epochs
would change with the number of ranks. Here both stay as they were at the job's first size.

| File | Job |
|---|---|
| `entry` | The decorator, and the job of the function that is running |
| `slices` | Cuts an epoch into global batches, and each of those into the ranks' slices |
| `loader` | The training data, which resumes in mid-epoch and makes the snapshots |
"""

from ringmend.torch._trainers.entry import current_job, elastic
from ringmend.torch._trainers.loader import TrainingLoader

__all__ = ["TrainingLoader", "current_job", "elastic"]
