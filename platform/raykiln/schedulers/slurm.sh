#!/bin/bash
#SBATCH --job-name=@NAME@
#SBATCH --nodes=@NODES@
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=@CPUS@
@GPU_LINE@#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
# Options of sbatch overrule these, as in: sbatch --partition=gpu --time=24:00:00 --mem=0 FILE
# Five minutes before the time limit the run takes a checkpoint and goes back into the queue.
set -uo pipefail

raykiln=(@PYTHON@ -m raykiln)
run="@ID@"
# shellcheck disable=SC2016
job=@JOB@
@EXPORTS@
unset RAYKILN_CLUSTER RAY_ADDRESS RAY_API_SERVER_ADDRESS

# Jobs that share a node get their own ports, token and folder.
port=$((20000 + SLURM_JOB_ID % 5000 * 2))
address="http://127.0.0.1:$((port + 1))"
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
RAYKILN_HOME=$(mktemp -d /tmp/raykiln.XXXXXX) || exit
export RAY_AUTH_TOKEN RAYKILN_HOME
printf %s "$job" >"$RAYKILN_HOME/job.yaml"

out_of_time='' follower=''
trap 'out_of_time=yes; [[ -z $follower ]] || "${raykiln[@]}" stop "$run" >/dev/null || kill "$follower"' USR1

on_nodes=(srun --ntasks-per-node=1 --cpus-per-task="$SLURM_CPUS_PER_TASK")
offer=(--cpus "$SLURM_CPUS_PER_TASK" --gpus @GPUS@)
"${on_nodes[@]}" --nodes=1 --ntasks=1 --nodelist="$SLURMD_NODENAME" "${raykiln[@]}" node head "${offer[@]}" \
  --port "$port" --dashboard-port "$((port + 1))" -- --temp-dir="$RAYKILN_HOME/ray" &
steps=($!)
if ((others = SLURM_JOB_NUM_NODES - 1)); then
  "${on_nodes[@]}" --nodes="$others" --ntasks="$others" --exclude="$SLURMD_NODENAME" \
    "${raykiln[@]}" node join "$(hostname):$port" "${offer[@]}" &
  steps+=($!)
fi

"${raykiln[@]}" node wait "$SLURM_JOB_NUM_NODES" --address "$address"
status=$?
if [[ $status == 0 && -z $out_of_time ]]; then
  "${raykiln[@]}" run "$RAYKILN_HOME/job.yaml" --id "$run" --address "$address" &
  follower=$!
  # The signal ends a wait early.
  wait "$follower" || wait "$follower"
  status=$?
elif [[ $status == 0 ]]; then
  status=130
fi

kill "${steps[@]}" 2>/dev/null
wait
srun --ntasks-per-node=1 rm -rf "$RAYKILN_HOME"
if [[ -n $out_of_time && $status -gt 2 ]]; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
