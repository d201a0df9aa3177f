name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  nox:
    name: ${{ matrix.session }}
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        session: [lint, types, tests(cpu), tests(cuda), slow, sanitizers, packages, docs]
        python: ["3.11"]
        include:
          - { session: versions(oldest), python: "3.10" }
          - { session: versions(newest), python: "3.13" }
    env:
      PIP_NO_CACHE_DIR: "1"
      # Optional repository variable: an index that serves CPU builds of torch.
      GRADWRIGHT_TORCH_INDEX: ${{ vars.GRADWRIGHT_TORCH_INDEX }}
    steps:
      - name: Make room for a CUDA build of torch, which takes about 10 GB to install
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc /opt/hostedtoolcache/CodeQL
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install nox
      - run: nox -s "${{ matrix.session }}"
