name: checks

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: checks-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  tests:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: .ci/run

  manual:
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make docs
      - uses: actions/upload-artifact@v4
        with:
          name: manual
          path: site

  installed:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - {python: "3.10", oldest: "1"}
          - {python: "3.14", oldest: ""}
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0  # pip clones the checkout, which it cannot do in full from a shallow one.
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: make test-installed OLDEST=${{ matrix.oldest }}

  systems:
    runs-on: ${{ matrix.system }}
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - {system: ubuntu-24.04-arm, jobs: ""}
          - {system: macos-15, jobs: ""}
          - {system: windows-2025, jobs: nodes database links knowledge dglke}  # The others' commands are refused there.
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - if: runner.os == 'macOS'
        run: brew install libomp  # for LightGBM
      - run: python tests/installed/install.py ${{ matrix.jobs }}
