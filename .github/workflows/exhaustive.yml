name: Exhaustive tests

on:
  schedule:
    - cron: "0 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  tests:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      - run: pip install ".[test]"
      - run: python -m pytest -m exhaustive --dist worksteal
  lowest-versions:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      - run: pip install uv
      - run: uv pip compile --resolution lowest-direct --no-deps pyproject.toml -o constraints.txt
      - run: pip install -c constraints.txt ".[test]"
      - run: python -m pytest tests/{likelihood,linear,ratios,sampling,shape,studies}
