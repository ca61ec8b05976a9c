#!/usr/bin/env bash
# Compiles the library, the program and the Python module for a Mac with Apple's processor. Zig's clang
# brings macOS's own headers and libc++. Nothing is linked, since the libraries here are for Linux.
set -euo pipefail
cd "$(dirname "$0")/../.."
work=$PWD/build-macos
mkdir -p "$work/include"
for name in oneapi hwy fmt google yaml-cpp CLI nlohmann fast_float pcre2.h utf8proc.h zlib.h zconf.h zstd.h; do
  ln -sfn "/usr/include/$name" "$work/include/$name"
done
ln -sf "$work/zig/include/omp.h" "$work/include"
python=$(.env/bin/python -c 'import sysconfig; print(sysconfig.get_path("include"))')
nanobind=$(.env/bin/python -m nanobind --include_dir)

# The units and definitions are those of the build for Linux.
.env/bin/python - <<'PYTHON' |
import json, shlex
for unit in json.load(open("build/compile_commands.json")):
    if "/tests/" not in unit["file"] and "/tests" not in unit["directory"] and not unit["file"].endswith(".pb.cc"):
        words = [word for word in shlex.split(unit["command"]) if word.startswith("-D") and "MPI" not in word]
        print(shlex.join([*words, unit["file"].replace("platform/linux", "platform/posix")]))
PYTHON
  ZIG_GLOBAL_CACHE_DIR=$work/cache xargs -L 1 -P "$(nproc)" "$work/zig/bin/zig" c++ -target aarch64-macos.14.0 \
    -std=c++20 -O0 -g0 -ferror-limit=0 -Xclang -fopenmp -Wall -Wextra -Werror -Wno-missing-field-initializers -I. \
    -isystem build/generated -isystem "$work/include" -isystem "$python" -isystem "$nanobind" -c -o "$work/unit.o"
echo "Everything compiles for macOS."
