name: CI

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

jobs:
  shard:
    name: ${{ matrix.backend }} ${{ matrix.index }}, Python ${{ matrix.python }}
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12", "3.13"]
        backend: [cpu]
        index: [0, 1]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      # Bazel's sandbox and the tests of several hosts make namespaces.
      - run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: tools/build.py shard ${{ matrix.backend }} ${{ matrix.index }} 2 --python ${{ matrix.python }}

  stage:
    name: ${{ matrix.stage }}
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        stage: [lint, system, simulate, integration]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.13
            3.11
      - run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      # The integration tests take rule sets from Debian. Name a mirror in the variable DEBIAN_MIRROR.
      - run: sudo apt-get install --yes debian-archive-keyring g++-12
      - run: .ci/run ${{ matrix.stage }}
        env:
          CXX: g++-12 # The one with which the wheel is known to be manylinux_2_28.
          DISTRIBUTE_DEBIAN_MIRROR: ${{ vars.DEBIAN_MIRROR }}
