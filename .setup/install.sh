# shellcheck shell=bash
# Installs what each command of ./run needs: from Debian's packages where it may, and otherwise from
# conda-forge and PyPI, into the checkout.

PYTHON_PACKAGES=(numpy pyyaml pytest ruff mypy transformers tensorboard onnx onnxruntime)
PIP_PACKAGES=(playwright nanobind nanobind-backend cloudpickle pyarrow pandas nbclient ipykernel
  matplotlib markdown-it-py peft seqeval sentence-transformers soundfile soxr)
OLD_TRANSFORMERS=(4.51.3 4.57.1)
READER_PACKAGES=('mlx[cpu]' mlx-lm ctranslate2 'lm-eval[hf]' onnxruntime-genai)
PYTHON_ENV=$PWD/.env
TOOLCHAIN=$PWD/.cache/toolchain
LINTERS=$PWD/.cache/linters
CONDA=$(command -v micromamba || command -v mamba || command -v conda || echo "${MAMBA_EXE:-${CONDA_EXE:-}}")

# Column 2 of packages.txt is Debian's, and 3 is conda-forge's.
build_packages() {
  awk -v column="$1" '!/^#/ && $column != "-" {print $column}' .setup/packages.txt
}

missing_from_debian() {
  local package
  for package; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || echo "$package"
  done
}

# sudo asks for a password only of someone whom it is likely to admit.
may_use_apt() {
  command -v apt-get >/dev/null || return 1
  ((EUID == 0)) || sudo -n true 2>/dev/null ||
    { [[ -t 0 ]] && id -nG | grep -qwE 'sudo|admin' && sudo -v; }
}

# Installs those of these Debian packages that are missing. It fails if it may not.
from_debian() {
  local missing as_root=env
  read -ra missing <<<"$(missing_from_debian "$@" | xargs)"
  ((${#missing[@]})) || return 0
  may_use_apt || return 1
  ((EUID == 0)) || as_root=sudo
  echo "Installing ${missing[*]}" >&2
  $as_root apt-get update -qq
  $as_root env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

need() {
  from_debian "$@" || echo "apt cannot install here, so this relies on your own versions of: $*" >&2
}

# from_conda_forge FOLDER PACKAGE...: an environment with just these, unless the folder is one already.
from_conda_forge() {
  local folder=$1
  shift
  [[ $(cat "$folder/conda-packages.txt" 2>/dev/null) == "$*" ]] && return
  if [[ -z $CONDA ]]; then
    echo "This takes packages from conda-forge, and so needs micromamba, mamba or conda on the PATH." >&2
    echo "micromamba is one file, and installs without root:  \"\$SHELL\" <(curl -L micro.mamba.pm)" >&2
    exit 1
  fi
  echo "Installing $* into $folder" >&2
  rm -rf "$folder"
  CONDA_PKGS_DIRS=${CONDA_PKGS_DIRS:-$PWD/.cache/conda} \
    "$CONDA" create -y -q -p "$folder" --override-channels -c conda-forge "$@" >/dev/null
  echo "$*" >"$folder/conda-packages.txt"
}

# use_toolchain FOLDER PACKAGE...: builds that follow take those libraries, and that compiler.
use_toolchain() {
  local compiler=(g++ gxx=14 binutils)
  [[ $(uname) == Darwin ]] && compiler=(clang++ clangxx llvm-openmp)
  [[ $* == *gxx=* ]] && compiler=(g++ binutils)
  from_conda_forge "$@" "${compiler[@]:1}"
  export PATH=$1/bin:$PATH CMAKE_PREFIX_PATH=$1 CXX=$1/bin/${compiler[0]}
}

# Debian 12 and Ubuntu 24.04 are the first with new enough packages.
is_recent_debian() {
  command -v dpkg >/dev/null && dpkg --compare-versions "$(getconf GNU_LIBC_VERSION | cut -d' ' -f2)" ge 2.36
}

# The compiler and the libraries. A checkout that has taken conda-forge's once keeps to them.
# shellcheck disable=SC2046
need_toolchain() {
  if [[ ! -d $TOOLCHAIN && ${TAPEFORMER_PACKAGES:-} != conda-forge ]]; then
    is_recent_debian && from_debian $(build_packages 2) && return
    if [[ -z $CONDA ]] && command -v cmake >/dev/null && command -v ninja >/dev/null; then
      echo "Neither apt nor micromamba can install here, so this builds with your own libraries." >&2
      return
    fi
  fi
  [[ -d $TOOLCHAIN ]] || rm -f build*/CMakeCache.txt
  set -f
  use_toolchain "$TOOLCHAIN" $(build_packages 3)
  set +f
}

# conda-forge has llama.cpp, and a small build of PyTorch for the CPU. Without micromamba, pip gets
# the large one, and the GGUF tests need a llama.cpp of your own on the PATH.
need_python() {
  local wanted="${PYTHON_PACKAGES[*]} ${PIP_PACKAGES[*]}"
  if [[ $(cat "$PYTHON_ENV/packages.txt" 2>/dev/null) != "$wanted" ]]; then
    echo "Installing PyTorch, $wanted into $PYTHON_ENV" >&2
    rm -rf "$PYTHON_ENV"
    if [[ -n $CONDA ]]; then
      from_conda_forge "$PYTHON_ENV" python=3.11 pip pytorch-cpu llama.cpp "${PYTHON_PACKAGES[@]}"
    else
      need python3-venv python3-dev
      python3 -m venv "$PYTHON_ENV"
      "$PYTHON_ENV/bin/pip" install -q torch "${PYTHON_PACKAGES[@]}"
    fi
    "$PYTHON_ENV/bin/python" -m pip install -q --root-user-action ignore "${PIP_PACKAGES[@]}"
    echo "$wanted" >"$PYTHON_ENV/packages.txt"
  fi
  PATH=$PYTHON_ENV/bin:$PATH
}

# Exports must also work in the versions that people still have. Each goes in a folder of its own,
# which a test puts on its path. It keeps the environment's numpy, which PyTorch was built with.
need_old_transformers() {
  local version folder
  for version in "${OLD_TRANSFORMERS[@]}"; do
    folder=$PYTHON_ENV/transformers-$version
    [[ -d $folder ]] && continue
    echo "Installing transformers $version into $folder" >&2
    rm -rf "$folder.partial"
    python -m pip install -q --root-user-action ignore --no-warn-conflicts \
      --target "$folder.partial" "transformers==$version"
    rm -rf "$folder.partial"/numpy*
    mv "$folder.partial" "$folder"
  done
}

# These tools have environments of their own, so that what they install changes no other test. The
# Python one sees PyTorch in the main one. Without micromamba, put an ollama of your own on the PATH.
need_readers() {
  local folder=$PWD/.cache/readers ollama=$PWD/.cache/ollama
  if [[ $(cat "$folder/packages.txt" 2>/dev/null) != "${READER_PACKAGES[*]}" ]]; then
    echo "Installing ${READER_PACKAGES[*]} into $folder" >&2
    python -m venv --clear "$folder"
    python -c 'import site; print(*site.getsitepackages())' \
      >"$("$folder/bin/python" -c 'import site; print(site.getsitepackages()[0])')/main.pth"
    "$folder/bin/python" -m pip install -q "${READER_PACKAGES[@]}"
    echo "${READER_PACKAGES[*]}" >"$folder/packages.txt"
  fi
  [[ -z $CONDA ]] || from_conda_forge "$ollama" 'ollama=*=cpu*'
  PATH=$folder/bin:$ollama/bin:$PATH
}

# Without a CUDA toolkit, NVIDIA's packages on PyPI serve to compile the plug-in.
need_cuda() {
  command -v nvcc >/dev/null && return
  if [[ ! -x .cache/cuda/nvidia/cu13/bin/nvcc ]]; then
    python3 -m pip --version >/dev/null 2>&1 || need python3-pip
    echo "Installing nvcc and cuBLAS into .cache/cuda" >&2
    python3 -m pip install -q --root-user-action ignore --target .cache/cuda \
      'cuda-toolkit[nvcc,cccl,cublas]==13.0.*'
  fi
  PATH=$PWD/.cache/cuda/nvidia/cu13/bin:$PATH
}

# From version 22 on, clang-tidy does not search the system's headers, and so is three times as fast.
need_linters() {
  need clang-format
  from_conda_forge "$LINTERS" clang-tools=22.1 clang-22 llvm-openmp actionlint shellcheck
}
