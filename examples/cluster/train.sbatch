#!/bin/bash
# One rank for each Slurm task:  sbatch train.sbatch python train.py --epochs 3
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
# Keep the allocation if a node fails, so that under on-failure=continue the other nodes go on.
#SBATCH --no-kill
set -euo pipefail

# A new secret for each job. srun hands it to the tasks in their environment.
RINGMEND_TOKEN=$(head -c 24 /dev/urandom | base64)
export RINGMEND_TOKEN

srun --label --distribution=block ringmend doctor
srun --label --distribution=block --no-kill --kill-on-bad-exit=0 "$@"
