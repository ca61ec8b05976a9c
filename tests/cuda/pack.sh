#!/usr/bin/env bash
# Makes dist/gpu-tests.tar.gz: with the wheel, all that on_a_gpu.sh needs on a machine with no network.
set -euo pipefail
kit=$(mktemp -d)
trap 'rm -r "$kit"' EXIT
mkdir "$kit/lib"
strip -o "$kit/gpu_tests" build/tests/cuda/gpu_tests_plain
ldd "$kit/gpu_tests" | awk '$2 == "=>" && $1 !~ /^lib(c|m|dl|pthread|stdc\+\+|gcc_s)\.so/ {print $3}' |
  xargs cp -L -t "$kit/lib"
pythons=(build-wheel/*/bin/python)
for version in 3.10 3.11 3.12 3.13 3.14; do
  "${pythons[0]}" -m pip download -q --no-deps --only-binary :all: --python-version $version \
    -d "$kit/wheels" 'nanobind-backend<2'
done
tar -czf dist/gpu-tests.tar.gz -C "$kit" .
du -ch dist/gpu-tests.tar.gz dist/tapeformer-*.whl
