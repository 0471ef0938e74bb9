"""How soon three emulated hosts are ready, beside `import torch` on one. Needs Linux and root."""

import shutil
import statistics
import sys
import time

from emulated_hosts import EmulatedHosts


def main() -> None:
    times: dict[str, list[float]] = {"import torch": [], "direct": [], "tunnel": []}
    with EmulatedHosts("1gbit", quota=0.35) as hosts:
        print("Quota {:.2f} core: a plain ResNet-18 step takes {:.1f} s".format(*hosts.calibrate()))
        for _ in range(3):
            for name, seconds in times.items():
                for sshd in hosts.sshds:  # So that the package is shipped every time.
                    shutil.rmtree(sshd.home / ".add-package", ignore_errors=True)
                started = time.perf_counter()
                if name == "import torch":
                    hosts.output(1, sys.executable, "-c", name)
                else:
                    hosts.up("--link", name)
                seconds.append(time.perf_counter() - started)
                hosts.down()
    medians = {name: statistics.median(seconds) for name, seconds in times.items()}
    for name, seconds in medians.items():
        print(f"{name:<14}{seconds:5.1f} s")
    print(f"{'target':<14}{2 * medians['import torch'] + 3:5.1f} s")


if __name__ == "__main__":
    main()
