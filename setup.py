"""Lists the packages. The root folder is itself `foredraft`, a layout that pyproject.toml alone cannot search."""

from setuptools import find_packages, setup

setup(
    packages=["foredraft", *(f"foredraft.{name}" for name in find_packages())],
    script_name="setup.py",  # Else it would be installed as a module of the package.
)
