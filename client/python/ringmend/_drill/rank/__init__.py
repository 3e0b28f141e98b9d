"""The part of a drill that runs inside a rank.

| Module | Job |
|---|---|
| `program` | Runs the script with seeded generators, and reports how it ends |
| `imports` | Changes a library once the script has imported it |
| `frameworks` | Turns off the frameworks' saving, resuming and uploads |
| `recorder` | Records each step, kills the victim, and stops the trial |
| `inputs` | What the trained modules are called with |
| `objects`, `summaries` | The live modules and optimizers, and what is recorded of their tensors |
| `frames` | The script's variables, and the end of its loop |
"""
