#!/usr/bin/env bash
# Cross-builds the kernel tests for 64-bit Arm, and runs them under qemu-user. Debian's libraries for
# Arm are unpacked into build-arm/, so the system's own packages stay as they are.
set -euo pipefail
cd "$(dirname "$0")/../.."
root=$PWD/build-arm/root

if [[ ! -d $root ]]; then
  mkdir -p build-arm/apt/lists/partial
  (
    cd build-arm/apt
    apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o "APT::Sandbox::User=$(id -un)"
      -o "Dir::State::Lists=$PWD/lists" -o Dir::State::status=/dev/null -o "Dir::Cache=$PWD")
    "${apt[@]}" update
    "${apt[@]}" download '^libdnnl([0-9.]+|-dev)$' '^libhwy([0-9t]+|-dev)$' '^libfmt([0-9]+|-dev)$' \
      libgtest-dev libgmock-dev ocl-icd-libopencl1
    for package in *.deb; do dpkg -x "$package" unpacked; done
    mv unpacked "$root"
  )
fi

libraries=$root/usr/lib/aarch64-linux-gnu
cmake -S tests/platforms -B build-arm -G Ninja -DCMAKE_BUILD_TYPE=Release -DCMAKE_SYSTEM_NAME=Linux \
  -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ \
  -DCMAKE_PREFIX_PATH="$root/usr" -DCMAKE_EXE_LINKER_FLAGS="-Wl,-rpath-link,$libraries" >/dev/null
cmake --build build-arm -j "$(nproc)"
qemu-aarch64 -cpu neoverse-n1 -L /usr/aarch64-linux-gnu -E "LD_LIBRARY_PATH=$libraries" \
  -E OMP_WAIT_POLICY=passive build-arm/kernel_tests "$@"
