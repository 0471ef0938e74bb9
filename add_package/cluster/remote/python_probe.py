"""Asks an interpreter what it has of the libraries that workers need, without importing them."""

import json
import sys
from dataclasses import dataclass

from add_package.cluster.remote.python_candidates import output_of
from add_package.installer.environment import version_numbers
from add_package.installer.torch_install import OLDEST_TORCH

# What a worker imports, each as a requirement for pip.
NEEDS = {
    "torch": f"torch>={OLDEST_TORCH}",
    "redis": "redis[hiredis]>=5",
    "msgspec": "msgspec>=0.19",
    "numpy": "numpy>=1.26",
    "psutil": "psutil>=6",
    "platformdirs": "platformdirs>=4",
}
# A host can start without these. zeroconf finds a center whose address has changed, cryptography
# serves the data plane, and pynvml tells on Windows how much of a GPU's memory others use.
OPTIONAL = {"zeroconf": "zeroconf>=0.140", "cryptography": "cryptography>=47"}
if sys.platform == "win32":
    OPTIONAL["pynvml"] = "nvidia-ml-py"
# This runs in each candidate, Python 2 included.
_PROBE = """
import json, os, re, sys
info = {"path": sys.executable, "version": list(sys.version_info[:2]), "has": {}}
if sys.version_info >= (3, 11):
    from importlib.util import find_spec
    for name in sys.argv[1:]:
        spec = find_spec(name)
        if spec and spec.origin:
            site = os.path.dirname(os.path.dirname(spec.origin))
            marks = [f for f in os.listdir(site) if f.startswith(name + "-") and "-info" in f]
            info["has"][name] = marks[0][len(name) + 1 :].rsplit(".", 1)[0] if marks else "999"
            if name == "torch":
                text = open(os.path.join(site, "torch", "version.py")).read()
                info["torch_site"] = site
                built_for = re.search("^(cuda|hip|xpu)[^=]*= *['\\"][^'\\"]", text, re.MULTILINE)
                info["has_gpu_build"] = bool(built_for)
print("\\n" + json.dumps(info))
"""


@dataclass(frozen=True)
class PythonInfo:
    """An interpreter, and the versions of the libraries that it has."""

    path: str
    version: list[int]
    has: dict[str, str]
    # The folder that holds its torch, and whether that is built for any GPU.
    torch_site: str | None = None
    has_gpu_build: bool = False

    def lacks(self, requirements: dict[str, str] = NEEDS) -> list[str]:
        """Returns the names of the libraries that it does not have, or has too old."""
        return [
            name
            for name, requirement in requirements.items()
            if name not in self.has
            or version_numbers(self.has[name]) < version_numbers(requirement)
        ]


def probe(python: str) -> PythonInfo | None:
    """Describes an interpreter, or returns None if it does not run."""
    lines = output_of([python, "-c", _PROBE, *NEEDS, *OPTIONAL]).splitlines()
    return PythonInfo(**json.loads(lines[-1])) if lines and lines[-1].startswith("{") else None
