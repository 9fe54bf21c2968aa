#!/bin/bash
# Eight workers with one GPU each: sbatch manifests/slurm/array.sbatch job.toml
# For another number, change --array. It must start at 0 and have no gaps.
#SBATCH --job-name=shardgen
#SBATCH --array=0-7
#SBATCH --gpus=1
#SBATCH --cpus-per-task=12
#SBATCH --mem=96G
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --output=shardgen-%A_%a.log
#SBATCH --open-mode=append

# Slurm warns only this shell, which passes the signal on. On SIGTERM too it must live until the worker has saved.
shardgen run "$@" --require-progress --worker-count "$SLURM_ARRAY_TASK_COUNT" --worker-index "$SLURM_ARRAY_TASK_ID" &
worker=$!
trap 'warned=1; kill -USR1 "$worker"' USR1
trap 'kill -TERM "$worker"' TERM
# A signal ends a wait early, and the worker then needs a few seconds to save.
while kill -0 "$worker" 2> /dev/null; do wait "$worker"; done
wait "$worker"
code=$?

# Only after the warning: scancel also gives exit 75. One task's SLURM_JOB_ID is that of the whole array.
if [ "$code" = 75 ] && [ -n "${warned:-}" ]; then
    scontrol requeue "${SLURM_ARRAY_JOB_ID}_${SLURM_ARRAY_TASK_ID}"
fi
exit "$code"
