#!/usr/bin/env bash
# Installs Octavo as a user would, from a wheel and from git, and asks it a question.
# Usage: [TORCH=torch==X.Y.Z] tests/check_install.sh PYTHON, where PYTHON has `build`.
set -euo pipefail

python=$("${1:?give the Python to build with}" -c 'import sys; print(sys.executable)')
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
# Either of these would let the checkout stand in for a file that the package lacks.
unset PYTHONPATH
cd "$scratch"

check() {
    local source=$1 requirement=$2 answer
    echo "== Installing from $source"
    "$python" -m venv venv
    if [[ -n ${TORCH:-} ]]; then
        venv/bin/pip install --quiet "$TORCH"
    fi
    venv/bin/pip install --quiet "$requirement"
    answer=$(venv/bin/octavo generate --model HuggingFaceTB/SmolLM2-135M-Instruct "Hello")
    if [[ $answer != *[[:alpha:]]* ]]; then
        echo "Installed from $source, octavo gave no answer." >&2
        exit 1
    fi
    echo "Answer: $answer"
    rm -r venv
}

"$python" -m build --wheel --outdir dist "$checkout" >/dev/null
check "a wheel" dist/octavo-*.whl
check "git (the last commit)" "git+file://$checkout"
echo "Both installs answer."
