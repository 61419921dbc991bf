name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  make:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - { target: lint, python: "3.11" }
          - { target: test, python: "3.11" }
          - { target: test-long, python: "3.11" }
          - { target: test-install, python: "3.11" }
          - { target: test-lowest, python: "3.10" }
          - { target: test-guards, python: "3.14" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - if: matrix.target == 'test-long'
        run: sudo apt-get update && sudo apt-get install -y --no-install-recommends prometheus
      - run: make ${{ matrix.target }}

  # Our exports in the real server, against the client's tests.
  tf-serving:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    env:
      LABELGUARD_SERVING_IMAGE: tensorflow/serving:2.20.0
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: docker pull "$LABELGUARD_SERVING_IMAGE"
      - run: pip install --editable '.[test]'
      - run: pytest tests/serving tests/tiprdc -k docker
