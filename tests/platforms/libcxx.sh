#!/usr/bin/env bash
# Builds and tests everything with clang and libc++, as macOS does. Debian's C++ libraries are for
# libstdc++, so three of them are built again from its sources, in build-libcxx/.
set -euo pipefail
cd "$(dirname "$0")/../.."
work=$PWD/build-libcxx
export CXX=clang++-19 CC=clang-19 CXXFLAGS='-stdlib=libc++ -DFMT_HEADER_ONLY' CMAKE_GENERATOR=Ninja

if [[ ! -d $work/root ]]; then
  mkdir -p "$work/apt/lists/partial"
  (
    cd "$work/apt"
    # shellcheck disable=SC2016
    apt-get indextargets --format 'deb-src $(REPO_URI) $(RELEASE) main' 'Identifier: Packages' | sort -u >sources.list
    apt=(apt-get -qq -o "Dir::Etc::SourceList=$PWD/sources.list" -o Dir::Etc::SourceParts=/dev/null
      -o "APT::Sandbox::User=$(id -un)" -o "Dir::State::Lists=$PWD/lists" -o "Dir::Cache=$PWD")
    "${apt[@]}" update
    "${apt[@]}" source yaml-cpp protobuf googletest
    options=(-DCMAKE_POSITION_INDEPENDENT_CODE=ON -DCMAKE_INSTALL_PREFIX="$PWD/root" -Wno-dev)
    cmake -S yaml-cpp-*/ -B yaml "${options[@]}" -DYAML_CPP_BUILD_TESTS=OFF -DYAML_CPP_BUILD_TOOLS=OFF
    cmake -S googletest-*/ -B gtest "${options[@]}"
    cmake -S protobuf-*/ -B lite "${options[@]}" -Dprotobuf_BUILD_TESTS=OFF
    ninja -C yaml install && ninja -C gtest install && ninja -C lite libprotobuf-lite
    cp lite/libprotobuf-lite.a root/lib
    mv root "$work/root"
  ) >/dev/null
fi

cmake -B "$work" -DCMAKE_PREFIX_PATH="$work/root" -DTAPEFORMER_CUDA=OFF -DTAPEFORMER_WERROR=ON >/dev/null
cmake --build "$work" -j "$(nproc)"
# Debian's oneDNN brings GCC's OpenMP, which binds the first thread before LLVM's can count the cores.
ctest --exclude-regex '^Binding' --test-dir "$work" --output-on-failure -j "$(nproc)" "$@"
