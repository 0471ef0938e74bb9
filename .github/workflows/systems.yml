name: Windows and macOS

on: [push, pull_request]

jobs:
  test:
    strategy:
      fail-fast: false
      matrix:
        os: [windows-latest, macos-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - if: runner.os == 'Windows'
        run: choco install memurai-developer --yes --no-progress
      - if: runner.os == 'macOS'
        run: brew install redis
      - run: python scripts/run.py demo
      - run: python scripts/run.py test
      - if: runner.os == 'Windows'
        name: Join this runner over its own OpenSSH server
        shell: pwsh
        run: |
          python init_compute.py --write-scripts setup
          powershell -ExecutionPolicy Bypass -File setup/setup-worker.ps1
          python init_compute.py --no-center-worker --accept-new-host-keys "$env:USERNAME@localhost"
          if ($LASTEXITCODE) { exit 1 }
          python scripts/run.py doctor
          if ($LASTEXITCODE) { exit 1 }
          python scripts/run.py down
