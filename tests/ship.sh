#!/usr/bin/env bash
# Checks the package as users get it, in new environments outside the checkout.
#   install    the main job, from a wheel beside an older TensorFlow, from a git URL, and beside tensorflow-cpu
#   lowest     the suite, with every dependency at its declared lower bound
#   guards     the guard suite, with the newest dependencies
# PYTHON names the interpreter to test. Further arguments go to pytest.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
uv=$root/.venv/bin/uv
python=$("$uv" python find --no-project "${PYTHON:-python3}")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
unset PYTHONPATH
cd "$work"

"$uv" build --quiet --python "$python" --out-dir dist "$root"
wheel=$(echo "$work"/dist/*.whl)
"$uv" venv --quiet --seed --python "$python" env

install() {
  "$uv" pip install --quiet --compile-bytecode --python env/bin/python "$@"
}

main_job() {
  LABELGUARD_PATH=native env/bin/labelguard evaluate --guard sum-kl --epochs 1 --report report.html
  env/bin/python -c "import tf_labelguard.parties.wire._protocol"
  test -f env/lib/*/site-packages/tf_labelguard/py.typed
}

run_tests() {
  cp -r "$root"/{README.md,pyproject.toml,.github,benchmarks,cc_ops,docs,examples,serving,tests,CHANGELOG.md} .
  ln -s env/lib/*/site-packages/tf_labelguard .  # For the tests that read the source.
  env/bin/python --version
  "$uv" pip freeze --quiet --python env/bin/python | grep -E '^(tensorflow|keras|numpy|duckdb|protobuf)=='
  env/bin/pytest -q -n 2 --dist worksteal -m "not long" "$@"
}

case "$1" in
  install)
    install 'tensorflow==2.19.*' pydantic
    env/bin/pip list --format=freeze > installed.txt  # As the README says.
    env/bin/pip install --quiet --constraint installed.txt "$wheel"
    env/bin/pip list --format=freeze > afterwards.txt
    if grep -vxFf afterwards.txt installed.txt; then
      echo "Installing changed the packages above." >&2
      exit 1
    fi
    env/bin/pip check
    env/bin/python -c "import pydantic; pydantic.create_model('Row', id=(int, ...))(id=1)"
    main_job
    env/bin/pip uninstall --quiet --yes tf_labelguard
    env/bin/pip install --quiet "git+file://$root"
    main_job
    install 'tensorflow-cpu==2.19.*'  # Now both are there, as after installing beside it. The README's cure follows.
    env/bin/pip uninstall --quiet --yes tensorflow
    env/bin/pip install --quiet --no-compile --force-reinstall --no-deps 'tensorflow-cpu==2.19.*'
    main_job
    ;;
  lowest)
    "$uv" pip compile --quiet --python "$python" --resolution lowest-direct --extra keras2 \
      "$root/pyproject.toml" > lowest.txt
    install --constraints lowest.txt "$wheel[test]"
    run_tests "${@:2}"
    ;;
  guards)
    install "$wheel[test]"
    run_tests tests/core tests/ops tests/guards "${@:2}"
    ;;
  *)
    echo "Give install, lowest or guards." >&2
    exit 2
    ;;
esac
