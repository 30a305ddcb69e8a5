"""Builds `foredraft.client` and `foredraft.protos` alone, from the folders beside this one.

The full distribution has the same modules, and pip lets two distributions overwrite and remove each other's files.
So this one keeps its own in a folder apart. A .pth file puts that after site-packages, where the full one wins.
"""

import runpy
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

FOLDER = "foredraft_client"
PACKAGE = f"{FOLDER}.foredraft"


class BuildWithPathFile(build_py):
    def run(self) -> None:
        super().run()
        Path(self.build_lib, f"{FOLDER}.pth").write_text(f"{FOLDER}\n")

    def find_package_modules(self, package: str, package_dir: str) -> list[tuple[str, str, str]]:
        """The root folder's setup.py is no part of the package."""
        return [found for found in super().find_package_modules(package, package_dir) if found[1] != "setup"]


setup(
    version=runpy.run_path("../__init__.py")["__version__"],
    packages=[PACKAGE, f"{PACKAGE}.client", f"{PACKAGE}.protos"],
    package_dir={PACKAGE: ".."},
    package_data={"": ["py.typed", "*.proto", "*.pyi"]},
    include_package_data=False,
    cmdclass={"build_py": BuildWithPathFile},
)
