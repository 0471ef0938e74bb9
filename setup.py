"""The metadata is in pyproject.toml. This only adds the set-up scripts to the built package."""

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithScripts(build_py):
    def run(self) -> None:
        super().run()
        self.copy_tree("workers", f"{self.build_lib}/add_package/workers")


setup(cmdclass={"build_py": BuildWithScripts})
