"""`ringmend drill`: runs a script's first steps with and without a kill, and compares them.

| Module | Job |
|---|---|
| `command` | Asks the user, chooses the trials and prints their rows |
| `trial` | Runs one job, and reads what its ranks have recorded |
| `records` | The files through which the drill and the ranks talk |
| `compare`, `distance` | The verdict on a trial, and how far apart two runs' tensors are |
| `start` | The program that each rank runs in place of the script |
| `rank/` | What happens inside a rank. Only this imports torch |
"""
