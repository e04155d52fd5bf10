#!/usr/bin/env bash
# Run the GPU tests and benchmarks on a host that has PyTorch, Triton and Lightning, and no network.
#
#   benchmarks/gpu.sh download        on a connected machine: fill the folder of wheels
#   benchmarks/gpu.sh list            name the parts
#   benchmarks/gpu.sh run [PART...]   on the host: install, then run these parts, or all
#
# Settings, from the environment:
#   PYTHON       the interpreter (python3)
#   WHEELS       the folder of wheels (wheels)
#   RESULTS      where each part's log and results go (results)
#   HOST_PYTHON  for `download`, the host's version of Python (3.12)
#   SECONDS_PER_PART  one limit for every part, in place of each one's own
#   TINY=1       parts run at toy sizes on a CPU, to try the script
set -euo pipefail
cd "$(dirname "$0")/.."

PYTHON=${PYTHON:-python3}
WHEELS=${WHEELS:-wheels}
RESULTS=${RESULTS:-results}

SIZE="--config 124m --model.vocab_size 50304 --lengths 1024 8192 --batches 4 --seconds 0.3"
FIT="--config 124m --data.batch_size 32 --trainer.max_steps 100 --optimizer.warmup 20"
WORKERS=8
if [[ -n ${TINY:-} ]]; then
    SIZE="--config quickstart --model.n_layers 1 --lengths 48 --batches 1 --seconds 0"
    FIT="--config quickstart --model.n_layers 4 --trainer.max_steps 2"
    WORKERS=0
fi
FIT+=" --data.path stdlib --data.tokenizer bytes --data.eval_tokens 32768"
FIRST=tests/kernels/test_first_use_gpu.py
LARGE=tests/kernels/test_triton_gpu.py
KERNELS="-m benchmarks.gpu_kernels --out @.jsonl ${TINY:+--tiny}"

# One line for each part: its name, the seconds that it may take, then Python's arguments.
# @ stands for $RESULTS/NAME. The first three take ten minutes at most, and answer the most.
PARTS="
check        240 -m pytest -m gpu -v -n $WORKERS $FIRST tests/kernels/test_delta.py --junitxml @.xml
fit          180 -m zoo fit $FIT --config gqa --trainer.default_root_dir @
moba         180 $KERNELS moba
fit-hybrid   540 -m zoo fit $FIT --config kda-mla --model.compile true --trainer.default_root_dir @
fit-sparse   540 -m zoo fit $FIT --config mla-dsa --model.compile true --trainer.default_root_dir @
tests        540 -m pytest -m gpu -n $WORKERS --ignore $FIRST --ignore $LARGE --junitxml @.xml
large-tests  540 -m pytest -m gpu -v $LARGE --junitxml @.xml
dense        540 $KERNELS dense
decode       540 $KERNELS decode
latent       540 $KERNELS latent
window       540 $KERNELS window
sink         540 $KERNELS sink
score_mod    540 $KERNELS score_mod
gathered     540 $KERNELS gathered
delta        540 $KERNELS delta
layers       540 -m benchmarks.training layers --out @.jsonl ${TINY:+--tiny}
gpt2         540 -m benchmarks.training gpt2 --out @.jsonl ${TINY:+--tiny}
shortcuts    540 -m benchmarks.decoding shortcuts --out @.jsonl ${TINY:+--tiny}
variants     540 -m zoo bench $SIZE ${TINY:+--variants gqa} --output @
generation   540 -m zoo bench --work prefill decode $SIZE ${TINY:+--variants gqa} --output @
sparse       540 -m zoo bench --work train prefill decode $SIZE --config mla-dsa --output @
"

names() { awk 'NF { print $1 }' <<<"$PARTS"; }

# What pyproject.toml asks of the named packages, one a line.
requirements() {
    "$PYTHON" - "$@" <<'PY'
import re, sys, tomllib
with open("pyproject.toml", "rb") as file:
    settings = tomllib.load(file)
project = settings["project"]
extras = [line for name in ("xformers", "fla") for line in project["optional-dependencies"][name]]
for line in project["dependencies"] + extras + settings["build-system"]["requires"]:
    if re.match(r"[\w-]+", line)[0] in sys.argv[1:]:
        print(line.partition(";")[0])  # markers would describe this machine, not the host
PY
}

download() {
    local pip=("$PYTHON" -m pip download --quiet --dest "$WHEELS" --only-binary :all:
        --implementation cp --python-version "${HOST_PYTHON:-3.12}"
        --platform manylinux2014_x86_64 --platform manylinux_2_17_x86_64
        --platform manylinux_2_28_x86_64)
    rm -f "$WHEELS"/*.whl  # two versions of one package would stop the install
    "${pip[@]}" -r <(requirements jsonargparse docstring-parser omegaconf rustbpe submitit hatchling)
    # Their dependencies would bring another PyTorch, and an older jsonargparse.
    "${pip[@]}" --no-deps litgpt einops -r <(requirements xformers nvidia-cuda-runtime-cu12 fla-core)
    du -sh "$WHEELS"
}

# Into a folder of its own and without dependencies, so the host's packages stay as they are.
install() {
    if ! compgen -G "$WHEELS/*.whl" >/dev/null; then
        echo "No wheels in $WHEELS. Run '$0 download' on a connected machine first." >&2
        exit 2
    fi
    site=$(mktemp -d)
    trap 'rm -rf "$site"' EXIT
    local pip=("$PYTHON" -m pip install --quiet --no-index --no-deps --no-compile --no-cache-dir
        --ignore-requires-python)
    export PYTHONPATH="$site/zoo:$site/wheels${PYTHONPATH:+:$PYTHONPATH}"
    "${pip[@]}" --target "$site/wheels" "$WHEELS"/*.whl
    "${pip[@]}" --target "$site/zoo" --no-build-isolation .
}

run() {
    local name seconds words failed=()
    (($#)) || set -- $(names)
    for name; do
        names | grep -qxF -- "$name" || { echo "No part '$name'. Parts:" $(names) >&2; exit 2; }
    done
    install
    mkdir -p "$RESULTS"
    export TRITON_INTERPRET=${TINY:-0} PYTHONUNBUFFERED=1
    if [[ -z ${TINY:-} ]]; then
        "$PYTHON" -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "No GPU.")'
    fi
    { "$PYTHON" -m pip list --format freeze; nvidia-smi || true; } >"$RESULTS/host.txt" 2>&1
    for name; do
        read -ra words < <(awk -v name="$name" '$1 == name { $1 = ""; print }' <<<"$PARTS")
        seconds=${SECONDS_PER_PART:-${words[0]}} words=("${words[@]:1}")
        echo "== $name"
        timeout --kill-after 10 "$seconds" "$PYTHON" "${words[@]/#@/$RESULTS/$name}" 2>&1 |
            tee "$RESULTS/$name.log" || failed+=("$name")
    done
    if ((${#failed[@]})); then
        echo "Failed or ran out of time: ${failed[*]}" >&2
        exit 1
    fi
}

case ${1:-} in
download) download ;;
list) names ;;
run) run "${@:2}" ;;
*) sed -n '2,/^set /s/^# \?//p' "benchmarks/${0##*/}" >&2 && exit 2 ;;
esac
