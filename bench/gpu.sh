#!/usr/bin/env bash
# GPU tests, tuning and the benchmark, from a bare checkout with no network, in under nine minutes.
#
#   bench/gpu.sh --fetch       beforehand, with a network: put what the GPU machine may lack in wheels/
#   bench/gpu.sh [STAGE...]    by default: tests tune encoder attention gemms rest. Also: suite, sanitize
#   bench/gpu.sh --rehearse    the default stages on a CPU, at toy size
#
# Each stage is a process of its own under a time limit. Logs, the tile table and the result file go to $OUT (out/).
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
out=$(realpath -m "${OUT:-out}")

if [[ ${1:-} == --fetch ]]; then
  exec "$python" -m pip download --no-deps --only-binary=:all: --python-version "${GPU_PYTHON:-3.12}" -d wheels \
    --platform manylinux_2_28_x86_64 --platform manylinux_2_24_x86_64 --platform manylinux2014_x86_64 \
    fa3-fwd einops simplejpeg click tqdm pytest pytest-xdist execnet iniconfig pluggy pygments
fi

mkdir -p "$out"
export PYTHONUNBUFFERED=1 PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}"
if compgen -G 'wheels/*.whl' >/dev/null; then
  site=$(mktemp -d)
  trap 'rm -rf "$site"' EXIT
  for wheel in wheels/*.whl; do "$python" -m zipfile -e "$wheel" "$site"; done
  PYTHONPATH+=":$site"
fi

tests=(-n 12 -m "not network" tests/kernels/test_attention.py tests/kernels/test_ops.py tests/vit)
tune=(--seconds 115) run=(--output "$out/result.json") small=(--workloads thumbnail photo page) scale=1
if [[ ${1:-} == --rehearse ]]; then
  shift
  export TRITON_INTERPRET=1 CUDA_VISIBLE_DEVICES=
  tests=(tests/kernels/test_attention.py -k no_tokens)
  tune=(--ops attention_72 mlp_out embed_bytes --candidates 2)
  run+=(--towers toy --workloads toy --backend triton --dtype bfloat16 --rounds 1 --seconds 0)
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

# The default stages' limits come to 515 s.
for name in ${*:-tests tune encoder attention gemms rest}; do
  case $name in
  tests) stage tests 100 "$python" -m pytest -q --tb=short "${tests[@]}" ;;
  tune)
    [[ -f $out/tiles.json ]] || cp kernels/tiles.json "$out/tiles.json"
    stage tune 130 "$python" bench/tune.py "${tune[@]}" --output "$out/tiles.json"
    ;;
  encoder) stage encoder 170 "$python" bench/run.py "${run[@]}" --sections encoder ;;
  attention) stage attention 45 "$python" bench/run.py --towers 8b "${run[@]}" --sections attention ;;
  gemms) stage gemms 30 "$python" bench/run.py --towers 8b "${run[@]}" "${small[@]}" --sections gemms ;;
  rest) stage rest 40 "$python" bench/run.py --towers 8b "${run[@]}" --sections python hosts files preprocess ;;
  suite) stage suite 520 "$python" -m pytest -q --tb=short -n 8 -m "not network" --continue-on-collection-errors ;;
  sanitize)
    PYTORCH_NO_CUDA_MEMORY_CACHING=1 stage sanitize 300 compute-sanitizer --error-exitcode 1 \
      "$python" -m pytest -q tests/kernels/test_attention.py tests/kernels/test_ops.py -k "amid_nan or ragged or bytes or far_above"
    ;;
  *) echo "bench/gpu.sh: there is no stage named $name" >&2 && exit 2 ;;
  esac
done

[[ -f $out/result.json ]] && "$python" -m bench.report "$out/result.json" | tee "$out/report.md"
((${#failed[@]} == 0)) || { echo "failed: ${failed[*]}" && exit 1; }
