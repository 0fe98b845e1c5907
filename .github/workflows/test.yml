name: test

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

jobs:
  plan:
    runs-on: ubuntu-24.04
    outputs:
      platforms: ${{ steps.jobs.outputs.platforms }}
      vendors: ${{ steps.jobs.outputs.vendors }}
      devices: ${{ steps.jobs.outputs.devices }}
    steps:
      - uses: actions/checkout@v6
      - id: jobs
        env:
          RUNNERS: ${{ vars.DEVICE_RUNNERS }}
        run: xargs python3 .github/jobs.py <<<"$RUNNERS" >>"$GITHUB_OUTPUT"

  main:
    name: tests on ${{ matrix.platform }}
    needs: plan
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.plan.outputs.platforms) }}
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - uses: ilammy/msvc-dev-cmd@v1  # torch.compile needs `cl`; elsewhere this does nothing
      - run: pip install nox && nox
      - name: Every extra builds and loads
        env:
          NATIVE: ${{ matrix.native }}
          EXTRAS: ${{ join(fromJSON(needs.plan.outputs.vendors).*.vendor, ',') }}
        run: pip install ".[$EXTRAS]" && xargs python .github/load_modules.py <<<"$NATIVE"
      - name: Apple's compiler accepts the shaders
        if: runner.os == 'macOS'
        run: python .github/compile_shaders.py

  stand-ins:
    name: ${{ matrix.vendor }} on stand-ins
    needs: plan
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.plan.outputs.vendors) }}
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: .ci/system-packages
      - run: pip install nox && nox -s "test-$VENDOR"
        env:
          VENDOR: ${{ matrix.vendor }}

  others:
    name: ${{ matrix.session }}
    strategy:
      fail-fast: false
      matrix:
        session: [lint, test-loader, test-emulated, test-wheels, test-clients, test-oldest]
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v6
        with:
          fetch-depth: 0  # pip clones this clone
      - uses: actions/setup-python@v6
        with:
          python-version: |
            3.10
            3.11
      - run: .ci/system-packages
      - run: pip install nox
      - run: nox -s wheels
        if: matrix.session != 'lint'
      - run: nox -s "$SESSION"
        env:
          SESSION: ${{ matrix.session }}
          BITLATHE_WHEELS: dist

  devices:
    name: ${{ matrix.vendor }} on its device
    needs: plan
    # A pull request could run anything on these machines.
    if: github.event_name != 'pull_request' && needs.plan.outputs.devices != '[]'
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.plan.outputs.devices) }}
    runs-on: [self-hosted, "${{ matrix.runner }}"]
    steps:
      - uses: actions/checkout@v6
      - run: |
          python3 -m venv .nox/.runner
          .nox/.runner/bin/pip install nox
          .nox/.runner/bin/nox -s "test-$VENDOR" -- --on-device --full
        env:
          VENDOR: ${{ matrix.vendor }}
