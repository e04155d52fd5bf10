#!/usr/bin/env bash
# The MLRA paper's 2.9B run on two nodes of eight GPUs:
#   zoo prepare --config 2.9b --data.path CORPUS --data.cache_dir SHARED
#   sbatch examples/slurm.sbatch --config mlra4 --data.path CORPUS --data.cache_dir SHARED
#SBATCH --job-name=zoo
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# The srun of Slurm 22.05 and 23.02 does not inherit the cores from sbatch.
srun --cpus-per-task="$SLURM_CPUS_PER_TASK" zoo fit --config 2.9b "$@" --ckpt_path last \
    --trainer.num_nodes "$SLURM_JOB_NUM_NODES" --trainer.devices "$SLURM_NTASKS_PER_NODE"
status=$?

# 138 means that the run saved on Slurm's warning. The same command then continues it.
if ((status == 138)); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
