#!/usr/bin/env bash
# ./run.sh [flags]     sets up .venv and runs a short job: records, training, evaluation, export
# ./run.sh test        runs the tests
# ./run.sh COMMAND ... runs any command of main.py in that environment, such as gpu-check
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
venv=${VENV:-$here/.venv}
python=$venv/bin/python

install() { # extras
  local stamp="$venv/.installed-$1"
  if [ "$stamp" -nt "$here/setup.py" ]; then return; fi
  echo "Installing into $venv; the first time takes a few minutes." >&2
  local pip=("$python" -m pip install)
  if command -v uv >/dev/null; then
    pip=(uv pip install --python "$python" --compile-bytecode)
    [ -x "$python" ] || [ -n "${PYTHON:-}" ] || uv venv --quiet --seed --python '>=3.11,<3.15' "$venv"
  fi
  if [ ! -x "$python" ]; then
    if ! "${PYTHON:-python3}" -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 15))'; then
      echo "Error: Python 3.11 to 3.14 is needed; set PYTHON to one." >&2
      exit 1
    fi
    "${PYTHON:-python3}" -m venv "$venv"
  fi
  if ! "${pip[@]}" --editable "$here${1:+[$1]}" >"$venv/install.log" 2>&1; then
    echo "Error: the dependencies could not be installed; see $venv/install.log." >&2
    exit 1
  fi
  touch "$stamp" "$venv/.installed-"
}

if [ "${1:-}" = test ]; then
  shift
  install dev,gcs,heic,onnx,parquet,pretrained,ray,s3,serve,tf1
  cd "$here"
  exec "$python" -m pytest -n 2 --dist=loadfile --no-loadscope-reorder "$@"
fi

# nvidia-smi lists every GPU, also those that CUDA_VISIBLE_DEVICES hides.
gpus=$("${PYTHON:-python3}" -I "$here/cifar10_estimator/gpus.py" 2>/dev/null || echo 0)
if [ "$gpus" -gt 0 ]; then install gpu; else install ""; fi
case "${1:--}" in
  -h | --help | [!-]*) exec "$python" "$here/main.py" "$@" ;;
esac

data=${DATA_DIR:-cifar-10-data}
job=jobs/cifar-10
if [[ " $* " != *" --data"[-_]dir* && " $* " != *" --synthetic"* && -z "$(ls "$data" 2>/dev/null)" ]]; then
  if ! reason=$("$python" "$here/main.py" convert --data-dir="$data" 2>&1 | tee >(grep --line-buffered -v '^Error' >&2)); then
    grep -q 'Could not download' <<<"$reason" || { tail -n 1 <<<"$reason" >&2; exit 1; }
    echo "CIFAR-10 is not in $data and cannot be downloaded, so this run uses built-in drawn shapes." >&2
    data=shapes-data job=jobs/shapes
    [ -f "$data/manifest.json" ] || "$python" "$here/main.py" convert --dataset=shapes --data-dir="$data"
  fi
fi

# These are defaults: --hparams gives way to any flag.
defaults="data_dir='$data',job_dir=$job,num_gpus=$((gpus > 0 ? gpus : 4)),num_layers=8,recipe=fast,train_steps=600"
"$python" "$here/main.py" --hparams="$defaults" "$@"
echo "To see runs: $venv/bin/tensorboard --logdir=jobs" >&2
