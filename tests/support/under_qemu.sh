#!/bin/sh
# Runs support.every_cpu on an emulated 64-bit Arm, with Arm's own Python, torch, NumPy and LLVM.
#
#     under_qemu.sh PYTHON FOLDER
#
# PYTHON is this machine's, with Foredraft's dependencies. Those that have compiled code are installed again, for Arm,
# in FOLDER. ARM_FEATURES=+neon leaves out the dot product instructions.
set -eu
python=$1 folder=$(realpath -m "$2") tests=$(realpath "$(dirname "$0")/..")

need() { command -v "$1" >/dev/null || { echo "nothing was checked: $1 is missing. $2" >&2; exit 1; }; }
need qemu-aarch64 "Debian has it in the package qemu-user."

version=$("$python" -c 'import sysconfig; print(sysconfig.get_python_version())')
if [ ! -e "$folder/installed" ]; then
	need micromamba "It fetches a Python for Arm from conda-forge."
	CONDA_OVERRIDE_GLIBC=2.34 micromamba create --yes --quiet --no-pyc --prefix "$folder/python" \
		--platform linux-aarch64 --channel conda-forge "python=$version" sysroot_linux-aarch64=2.34
	compiled=$("$python" -m pip freeze |
		grep -iE '^(numba|llvmlite|numpy|scipy|safetensors|tokenizers|regex|pyyaml|psutil|markupsafe|kernels|pydantic.core)==')
	# Later builds of torch for Arm on PyPI need CUDA's libraries.
	"$python" -m pip install --quiet --upgrade --target "$folder/packages" --no-deps --only-binary :all: \
		$(printf -- '--platform %s_aarch64 ' manylinux_2_34 manylinux_2_28 manylinux_2_17 manylinux2014) \
		torch==2.9.1 $compiled
	touch "$folder/installed"
fi

ln -sfn "$(dirname "$tests")" "$folder/packages/foredraft"
pure=$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
# LLVM would read the features from this machine's /proc/cpuinfo.
NUMBA_CPU_NAME=generic NUMBA_CPU_FEATURES=${ARM_FEATURES:-+neon,+dotprod} \
	PYTHONPATH="$tests:$folder/packages:$pure" \
	qemu-aarch64 -cpu neoverse-n1 -L "$folder/python/aarch64-conda-linux-gnu/sysroot" \
	-E LD_LIBRARY_PATH="$folder/python/lib" "$folder/python/bin/python$version" -m support.every_cpu
