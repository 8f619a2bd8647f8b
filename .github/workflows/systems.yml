# The product on each system, from its own wheels. `.ci/run` has the full checks, for Debian.
name: systems

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  systems:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, macos-15, windows-2025]
        python: ["3.11", "3.14"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install ./core ./plugins/llama pytest
      - run: modelbay doctor
      - run: python -m pytest -q -m systems tests/test_systems.py
      - run: modelbay run HuggingFaceTB/SmolLM2-135M-Instruct "What is the capital of France?" --max-tokens 16
