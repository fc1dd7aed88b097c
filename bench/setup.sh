#!/bin/sh
# Make .venv-bench, which holds the rivals and sees the project's .venv, so both sides run on one torch.
set -eu
cd "$(dirname "$0")/.."
wanted=$(cat bench/requirements*.txt)
[ "$wanted" = "$(cat .venv-bench/installed 2>/dev/null)" ] && exit

packages() { "$1/bin/python" -c "import sysconfig; print(sysconfig.get_path('purelib'))"; }
.venv/bin/python -m venv .venv-bench
packages .venv >"$(packages .venv-bench)/project.pth"
.venv/bin/python -m pip freeze | grep -E '^(torch|transformers|numpy)==' >.venv-bench/constraints.txt
.venv-bench/bin/python -m pip install -q -c .venv-bench/constraints.txt -r bench/requirements.txt
.venv-bench/bin/python -m pip install -q --no-deps -r bench/requirements-rivals.txt
echo "$wanted" >.venv-bench/installed
