"""Both distributions, built from a copy of the tree and unpacked as pip would."""

import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

import foredraft

ROOT = Path(__file__).parents[2]
USE = """
import site, sys
site.addsitedir(sys.argv[1])
before = set(sys.modules)
import foredraft.client
print(foredraft.client.__file__)
print(*sorted({name.partition(".")[0] for name in sys.modules.keys() - before} - sys.stdlib_module_names))
"""
SOURCES = [marker.parent for marker in ROOT.glob("*/py.typed")]


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    tree = tmp_path_factory.mktemp("tree")
    for folder in (*SOURCES, ROOT / "client-only"):
        shutil.copytree(folder, tree / folder.name, ignore=shutil.ignore_patterns("build", "__pycache__"))
    for file in ("__init__.py", "py.typed", "setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, tree)
    return tree


def build_wheel(project):
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-P", "-c", build], cwd=project, check=True, capture_output=True)
    (built,) = project.glob(f"dist/*-{foredraft.__version__}-py3-none-any.whl")
    return zipfile.ZipFile(built)


@pytest.fixture(scope="module")
def wheel(tree):
    """That of `foredraft-client`."""
    with build_wheel(tree / "client-only") as built:
        yield built


def test_the_full_wheel_holds_every_module_and_no_other(tree):
    modules = [ROOT / "__init__.py", *(file for folder in SOURCES for file in folder.rglob("*.py"))]
    with build_wheel(tree) as built:
        held = {name for name in built.namelist() if name.endswith(".py")}
    assert held == {f"foredraft/{file.relative_to(ROOT)}" for file in modules}


def use_from(site):
    """Where `foredraft.client` is found, and which other packages it imports."""
    file, packages = subprocess.check_output([sys.executable, "-I", "-c", USE, site], text=True).splitlines()
    return Path(file).relative_to(site), set(packages.split())


def test_the_light_wheel_holds_the_client_and_the_contract_and_no_file_of_the_full_distribution(wheel):
    sources = [file for folder in ("client", "protos") for file in (ROOT / folder).iterdir() if file.is_file()]
    names = ["__init__.py", "py.typed", *(file.relative_to(ROOT) for file in sources)]
    expected = {"foredraft_client.pth", *(f"foredraft_client/foredraft/{name}" for name in names)}
    assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected


def test_the_light_wheel_needs_only_grpc_and_protobuf_and_gives_way_to_the_full_distribution(wheel, tmp_path):
    wheel.extractall(tmp_path)
    file, packages = use_from(tmp_path)
    assert file == Path("foredraft_client/foredraft/client/__init__.py")
    # gRPC imports its optional packages if it finds them, and Cython's modules register some of their own.
    assert {name for name in packages if not name.startswith(("grpc", "_", "cython"))} <= {
        "foredraft",
        "google",
        "typing_extensions",
    }
    shutil.copytree(tmp_path / "foredraft_client" / "foredraft", tmp_path / "foredraft")
    assert use_from(tmp_path)[0] == Path("foredraft/client/__init__.py")


def test_both_distributions_ask_for_the_same_versions():
    full, light = (tomllib.loads((ROOT / at / "pyproject.toml").read_text())["project"] for at in (".", "client-only"))
    assert set(light["dependencies"]) <= set(full["dependencies"])
    assert light["requires-python"] == full["requires-python"]
