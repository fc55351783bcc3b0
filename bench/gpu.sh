#!/usr/bin/env bash
# GPU tests, tuning and the benchmark, from a bare checkout with no network.
#
#   bench/gpu.sh --fetch       beforehand, with a network: put what the GPU machine may lack in wheels/
#   bench/gpu.sh [STAGE...]    by default: tests encoder attention gemms files host corpus. Also: tune, suite, sanitize
#   bench/gpu.sh --rehearse    the default stages and tune on a CPU, at toy size
#
# Each stage is a process of its own under a time limit. Logs, the tile table and the result file go to $OUT (out/).
# Stages after tune use its table.
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
out=$(realpath -m "${OUT:-out}")

if [[ ${1:-} == --fetch ]]; then
  exec "$python" -m pip download --no-deps --only-binary=:all: --python-version "${GPU_PYTHON:-3.12}" -d wheels \
    --platform manylinux_2_28_x86_64 --platform manylinux_2_24_x86_64 --platform manylinux2014_x86_64 \
    fa3-fwd einops simplejpeg xxhash click tqdm pytest pytest-xdist execnet iniconfig pluggy pygments
fi

mkdir -p "$out"
export PYTHONUNBUFFERED=1 PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}"
if compgen -G 'wheels/*.whl' >/dev/null; then
  site=$(mktemp -d)
  trap 'rm -rf "$site"' EXIT
  for wheel in wheels/*.whl; do "$python" -m zipfile -e "$wheel" "$site"; done
  PYTHONPATH+=":$site"
fi

stages=(tests encoder attention gemms files host corpus)
tests=(-n 14 --slow -m "not network" tests/hopper tests/kernels/test_attention.py tests/kernels/test_ops.py tests/vit)
tune=(--seconds 170) run=(--output "$out/result.json") small=(--workloads thumbnail photo page) scale=1
if [[ ${1:-} == --rehearse ]]; then
  shift
  export TRITON_INTERPRET=1 CUDA_VISIBLE_DEVICES=
  stages=(tests tune "${stages[@]:1}")
  tests=(tests/kernels/test_attention.py -k no_tokens)
  tune=(--towers toy --ops attention fc2 --candidates 2)
  run+=(--towers toy --workloads toy --backend triton --dtype bfloat16 --rounds 1 --seconds 0 --files 8)
  run+=(--engines fusedvit transformers-sdpa transformers-flash tuned vllm)
  small=() scale=10
elif ! "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
  echo "bench/gpu.sh: no CUDA GPU is present; --rehearse runs without one" >&2
  exit 2
fi

failed=()
stage() {
  local name=$1 limit=$(($2 * scale)) start=$SECONDS
  shift 2
  [[ -f $out/tiles.json ]] && export FUSEDVIT_TILES=$out/tiles.json
  timeout --kill-after=2 "$limit" "$@" >"$out/$name.log" 2>&1
  local status=$?
  echo "$name: exit $status after $((SECONDS - start)) s of $limit"
  ((status == 0)) || { failed+=("$name") && tail -n 15 "$out/$name.log"; }
}

measure() {
  stage "$1" "$2" "$python" bench/run.py "${@:3}" "${run[@]}"
}

for name in ${*:-${stages[*]}}; do
  case $name in
  tests) stage tests 200 "$python" -m pytest -q --tb=short --durations=8 "${tests[@]}" ;;
  tune) stage tune 200 "$python" bench/tune.py "${tune[@]}" --output "$out/tiles.json" ;;
  encoder) measure encoder 280 --sections encoder ;;
  attention) measure attention 80 "${small[@]}" ${small:+video} --sections attention ;;
  gemms) measure gemms 50 --towers 8b "${small[@]}" --sections gemms ;;
  files) measure files 60 --towers 8b --sections files ;;
  host)
    measure cold 120 --towers 8b --sections latency cold
    measure launching 80 --towers 8b 2b 0.8b --sections launching
    ;;
  corpus) measure corpus 120 --towers 8b --sections corpus --scratch "${SCRATCH:-/dev/shm}" ;;
  suite) stage suite 520 "$python" -m pytest -q --tb=short -n 14 -m "not network" --continue-on-collection-errors ;;
  sanitize)
    PYTORCH_NO_CUDA_MEMORY_CACHING=1 stage sanitize 200 compute-sanitizer --error-exitcode 1 "$python" -m pytest -q --slow \
      tests/hopper tests/kernels/test_attention.py tests/kernels/test_ops.py -k "same_right_bits or ragged or bytes or amid"
    ;;
  *) echo "bench/gpu.sh: there is no stage named $name" >&2 && exit 2 ;;
  esac
done

[[ -f $out/result.json ]] && "$python" -m bench.report "$out/result.json" | tee "$out/report.md"
((${#failed[@]} == 0)) || { echo "failed: ${failed[*]}" && exit 1; }
