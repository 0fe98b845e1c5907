# A tag such as v1.2.3 publishes. Started by hand, it only builds and tests.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  sources:
    runs-on: ubuntu-24.04
    outputs:
      platforms: ${{ steps.jobs.outputs.platforms }}
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - id: jobs
        run: python .github/jobs.py >>"$GITHUB_OUTPUT"
      - run: pip install nox && nox -s wheels
      - name: The tag names the version
        if: github.ref_type == 'tag'
        run: ls "dist/bitlathe-${GITHUB_REF_NAME#v}.tar.gz"
      - uses: actions/upload-artifact@v6
        with:
          name: dist-sources
          overwrite: true
          # This machine's native wheels would not run on older systems.
          path: |
            dist/*.tar.gz
            dist/*-none-any.whl

  wheels:
    name: wheels for ${{ matrix.platform }}
    needs: sources
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(needs.sources.outputs.platforms) }}
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - uses: actions/download-artifact@v6
        with:
          name: dist-sources
          path: dist
      - run: pip install nox "cibuildwheel==4.4.*"
      - name: Build each native wheel from its sdist
        env:
          NATIVE: ${{ matrix.native }}
          CONFIG: ${{ github.workspace }}/pyproject.toml
        run: |
          for name in $NATIVE; do
            cibuildwheel --config-file "$CONFIG" --output-dir dist dist/bitlathe_"$name"-*.tar.gz
          done
      - uses: ilammy/msvc-dev-cmd@v1  # torch.compile needs `cl`; elsewhere this does nothing
      - name: Test what will be published
        env:
          BITLATHE_WHEELS: dist
          NATIVE: ${{ matrix.native }}
        run: |
          nox
          pip install dist/*.whl
          xargs python .github/load_modules.py <<<"$NATIVE"
      - uses: actions/upload-artifact@v6
        with:
          name: dist-${{ matrix.platform }}
          overwrite: true
          path: dist/*-abi3-*.whl

  publish:
    # A platform that failed holds up no other. Rerunning it later publishes only what is missing.
    if: ${{ !cancelled() && github.event_name == 'push' && needs.sources.result == 'success' }}
    needs: [sources, wheels]
    runs-on: ubuntu-24.04
    environment: pypi
    permissions:
      id-token: write  # for trusted publishing
    steps:
      - uses: actions/download-artifact@v6
        with:
          pattern: dist-*
          merge-multiple: true
          path: dist
      - name: Some platform has passed its tests
        run: ls dist/*-abi3-*.whl
      - uses: pypa/gh-action-pypi-publish@release/v1
        with:
          skip-existing: true
