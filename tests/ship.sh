#!/usr/bin/env bash
# Checks the package as users get it, in new environments outside the checkout.
#   install    the main job, from a wheel built from the sdist, and from a git URL
#   versions   the guard suite on one such wheel, under the oldest and the newest TensorFlow
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
python=$(realpath --no-symlinks "$(command -v "${PYTHON:-python3}")")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
unset PYTHONPATH
cd "$work"

"$python" -m build --outdir dist "$root" > build.log || { cat build.log; exit 1; }
wheel=$(echo "$work"/dist/*.whl)

fresh() {
  "$python" -m venv --clear env
  env/bin/pip install --quiet "$@"
}

main_job() {
  LABELGUARD_PATH=native env/bin/labelguard evaluate --guard sum-kl --epochs 1 --report report.html
  env/bin/python -c "import tf_labelguard.parties._protocol"
  test -f env/lib/*/site-packages/tf_labelguard/py.typed
}

case "$1" in
  install)
    fresh "$wheel"
    main_job
    env/bin/pip uninstall --quiet --yes tf_labelguard
    env/bin/pip install --quiet "git+file://$root"
    main_job
    ;;
  versions)
    cp -r "$root/tests" "$root/pyproject.toml" .
    for tensorflow in "tensorflow==2.19.*" tensorflow; do
      fresh "$wheel" "$tensorflow" cryptography hypothesis pytest pytest-xdist
      env/bin/pip list --format=freeze | grep -E '^(tensorflow|keras)=='
      env/bin/pytest -q -n 2 --dist worksteal -m "not long" tests/core tests/ops tests/layers
    done
    ;;
  *)
    echo "Give install or versions." >&2
    exit 2
    ;;
esac
