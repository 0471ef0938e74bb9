"""Starts the cluster: python init_compute.py laptop2 laptop3. The same as `add-package up`."""

import importlib.util
import subprocess
import sys
from pathlib import Path

if __name__ == "__main__":
    set_up = Path(__file__).parent / "scripts" / "run.py"
    needs = "cloudpickle filelock msgpack paramiko platformdirs psutil redis rich torch"
    if set_up.exists() and not all(map(importlib.util.find_spec, needs.split())):
        # A fresh checkout: this makes its environment first.
        sys.exit(subprocess.call([sys.executable, str(set_up), "up", *sys.argv[1:]]))

    from add_package.cli import init_compute

    sys.exit(init_compute())
