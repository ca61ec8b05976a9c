#!/usr/bin/env bash
# Everything that needs a real GPU, from what `./run gpu pack` left in dist/. It installs nothing from
# the network. The machine needs Python with pip and PyTorch, and cuBLAS and the runtime of CUDA 13.
# Usage: on_a_gpu.sh [TEXT], where TEXT is Tiny Shakespeare or any other text of about 1 MB.
set -uo pipefail
kit=$(mktemp -d)
trap 'rm -r "$kit"' EXIT
tar -xzf dist/gpu-tests.tar.gz -C "$kit"
python3 -m pip install -q --no-index --no-deps --find-links "$kit/wheels" --target "$kit/site" \
  dist/tapeformer-*.whl nanobind-backend || exit
export PYTHONPATH=$kit/site XDG_CACHE_HOME=$kit/cache
export TAPEFORMER_CUDA_PLUGIN=${TAPEFORMER_CUDA_PLUGIN:-$kit/site/tapeformer/libtapeformer_cuda.so}
packages=$(python3 -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$packages/nvidia/cu13/lib:/usr/local/cuda/lib64
tapeformer=(python3 -m tapeformer)
text=${1:-$kit/text.txt}
[[ $# -gt 0 ]] || cat docs/*.md nn/* train/*/*.cpp >"$text"

# part SECONDS TITLE COMMAND...: the limits add up to under eight minutes.
failed=()
part() {
  printf '\n== %s\n' "$2"
  timeout "$1" "${@:3}" || failed+=("$2")
}

"${tapeformer[@]}" doctor train.device=cuda || exit
tests=(env "LD_LIBRARY_PATH=$LD_LIBRARY_PATH:$kit/lib")
part 50 "Kernels and short trainings" "${tests[@]}" "$kit/gpu_tests" --gtest_brief=1 '--gtest_filter=-GpuProgram.*'
for tool in memcheck racecheck; do
  part 40 "compute-sanitizer's $tool" "${tests[@]}" compute-sanitizer --tool $tool --error-exitcode 1 \
    "$kit/gpu_tests" --gtest_brief=1 '--gtest_filter=*KernelTest*'
done
part 100 "shakespeare.yaml against the CPU" python3 tests/bench/gpu.py loss "$text"
part 190 "Speed against PyTorch" python3 tests/bench/gpu.py speed
part 45 "The CPU on more and more cores" python3 tests/bench/gpu.py cores

((${#failed[@]} == 0)) || printf '\nFailed, or ran out of time: %s\n' "${failed[@]}"
((${#failed[@]} == 0))
