# A managed job on spot machines. Submit it from the folder that holds launch/ and your run.yaml:
#
#     sky jobs launch launch/skypilot.yaml --env SOURCE=git+URL --env REMOTE_DIR=s3://BUCKET/my-run
#
# Add --secret HF_TOKEN, and the like, to pass on a credential from your shell.
name: qlora
num_nodes: 2
workdir: .

resources:
  accelerators: A100:8
  use_spot: true
  job_recovery:
    recover_on_exit_codes: [143]  # Stopped by SIGTERM. SkyPilot also recovers by itself when a machine is gone.
    max_restarts_on_errors: 0  # It would retry bad input too, so platform.sh restarts after a crash.

envs:
  SOURCE: null  # qlora-dist isn't on PyPI: git+URL, or the path of a wheel or a clone in this folder.
  REMOTE_DIR: null
  EXTRAS: s3,gcs,azure,deepspeed,liger,vision
  TORCH: torch==2.13.0

setup: |
  set -e
  # The image's own Python may be too old. SkyPilot has installed uv.
  PATH=$PATH:~/.local/bin uv venv --seed --allow-existing --python 3.11 ~/qlora-venv
  case $SOURCE in
    *://*) package="qlora-dist[${EXTRAS}] @ $SOURCE" ;;
    *) package="$(realpath "$SOURCE")[${EXTRAS}]" ;;
  esac
  ~/qlora-venv/bin/pip install $TORCH "$package"

# `auto` is as for torchrun.sh, and dpo, kto, grpo, reward or distill may follow it. A spot machine may go without a signal.
run: |
  source ~/qlora-venv/bin/activate
  exec bash launch/platform.sh skypilot auto --config run.yaml \
    --remote_dir "$REMOTE_DIR" --output_dir ~/qlora-output --save_minutes 5
