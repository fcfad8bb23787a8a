#!/usr/bin/env bash
# Installs the client alone, from a wheel and from git, measures it, and adds an adapter with it.
# Usage: tests/check_client_install.sh PYTHON, where PYTHON has Octavo's development install.
set -euo pipefail

python=$("${1:?give the Python that runs the server}" -c 'import sys; print(sys.executable)')
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
server=
trap '[[ -z $server ]] || { kill "$server"; wait "$server" || true; }; rm -rf "$scratch"' EXIT
MAX_MEGABYTES=150

fail() {
    echo "$1" >&2
    exit 1
}

cd "$checkout"
"$python" - "$scratch" <<'PYTHON'
import sys

from tests.support.adapters import save_peft
from tests.support.checkpoints import tiny_model

model = tiny_model()
model.save_pretrained(f"{sys.argv[1]}/model")
save_peft(f"{sys.argv[1]}/adapter", model, target_modules=["q_proj"])
PYTHON
cd "$scratch"
"$python" -m octavo serve model --device cpu --port 0 --http-port 0 --kv-blocks 64 \
    --state-dir state >ready 2>log &
server=$!
# This would let the checkout stand in for a file that the package lacks.
unset PYTHONPATH

# The wheel is built from the sdist, which checks that too.
"$python" -m build --outdir dist "$checkout/clients/python" >/dev/null
"$python" -m build --wheel --outdir dist "$checkout" >/dev/null
until grep -qs '^Serving' ready; do
    kill -0 "$server" 2>/dev/null || { server=; fail "$(cat log)"; }
    sleep 1
done
address=$(sed -n 's/^Serving .* on \(.*\)\. Press.*/\1/p' ready)
url=$(grep -m 1 -o 'http://[^/]*' ready)

# The environment has no pip of its own, so its size is that of the client and what it needs.
pip() { "$python" -m pip --python venv/bin/python --quiet "$@"; }

check() {
    local source=$1 requirement=$2 megabytes
    echo "== Installing the client from $source"
    rm -rf venv
    "$python" -m venv --without-pip venv
    pip install --compile "$requirement"
    megabytes=$(($(du -sk venv | cut -f1) * 1024 / 1000000))
    echo "$(venv/bin/octavo --version) takes $megabytes MB on disk."
    ((megabytes < MAX_MEGABYTES)) || fail "That is not under $MAX_MEGABYTES MB."
    venv/bin/octavo adapter add "$source-grpc" ./adapter --server "$address"
    venv/bin/octavo adapter add "$source-http" ./adapter --server "$url"
}

check git "git+file://$checkout#subdirectory=clients/python"
check wheel dist/octavo_client-*.whl

echo "== Adding the whole of Octavo beside the client, and then removing each"
has_server() { venv/bin/python -c 'from octavo.installation import HAS_SERVER; print(HAS_SERVER)'; }
pip install --no-deps dist/octavo-*.whl
[[ $(has_server) == True ]] || fail "The client hides the whole of Octavo."
pip uninstall --yes octavo
venv/bin/python -m octavo adapter remove wheel-grpc --server "$address"
pip install --no-deps dist/octavo-*.whl
pip uninstall --yes octavo-client
[[ $(has_server) == True ]] || fail "Removing the client has broken the whole of Octavo."
ls venv/lib/*/site-packages/octavo/gateway/console/static/index.html
echo "The client installs and works."
