#!/bin/bash
#SBATCH --job-name=@NAME@
#SBATCH --nodes=@NODES@
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=@CPUS@
#SBATCH --mem=@MEMORY@G
@GPU_LINE@#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
# Options of sbatch overrule these, as in: sbatch --partition=gpu --time=24:00:00 --mem=0 FILE
# Five minutes before the time limit, and when it is preempted, the run takes a checkpoint and goes back into the queue.
set -eu

# shellcheck disable=SC2016
job=@JOB@
@EXPORTS@

# Slurm signals the script's own process, so Raykiln takes its place.
exec @PYTHON@ -m raykiln node slurm --id "@ID@" --gpus @GPUS@ <<<"$job"
