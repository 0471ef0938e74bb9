"""Starts the cluster: python init_compute.py laptop2 laptop3. The same as `add-package up`."""

import importlib.util
import subprocess
import sys
from pathlib import Path

if __name__ == "__main__":
    set_up = Path(__file__).parent / "scripts" / "run.py"
    needs = "chardet cloudpickle filelock msgspec packaging paramiko platformdirs psutil redis rich"
    if set_up.exists() and not all(map(importlib.util.find_spec, [*needs.split(), "torch"])):
        # In a fresh checkout, that script makes the environment first.
        sys.exit(subprocess.call([sys.executable, str(set_up), "up", *sys.argv[1:]]))

    from add_package.cli import init_compute

    sys.exit(init_compute())
