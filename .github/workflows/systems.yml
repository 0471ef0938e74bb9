name: Tests

on: [push, pull_request]

jobs:
  # The oldest release of torch that pyproject.toml allows, and the newest.
  linux:
    strategy:
      fail-fast: false
      matrix:
        torch: ["2.9", "2.16"]
    runs-on: ubuntu-latest
    container:
      # Debian has the packages of .ci/run, and some tests make network namespaces as root.
      image: python:3.12-bookworm
      options: --init --privileged --shm-size 2g
    timeout-minutes: 60
    env:
      UV_TORCH_BACKEND: cpu  # The runner has no GPU, and little disk.
    steps:
      - uses: actions/checkout@v4
      - name: Install the system packages
        env:
          DEBIAN_FRONTEND: noninteractive
        run: |
          apt-get update -qq
          apt-get install -y -qq --no-install-recommends openssh-server openssh-client \
            redis-server iproute2 nftables tcpdump chromium chromium-driver dataset-fashion-mnist
      - run: python scripts/run.py test --torch ${{ matrix.torch }}

  windows-and-macos:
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
