"""The distribution `foredraft-client`, built from a copy of the tree and unpacked as pip would."""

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


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    tree = tmp_path_factory.mktemp("tree")
    for folder in ("client", "protos", "client-only"):
        shutil.copytree(ROOT / folder, tree / folder, ignore=shutil.ignore_patterns("build"))
    for file in ("__init__.py", "py.typed", "setup.py"):
        shutil.copy(ROOT / file, tree)
    build = "from setuptools import build_meta; build_meta.build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=tree / "client-only", check=True, capture_output=True)
    with zipfile.ZipFile(tree / f"foredraft_client-{foredraft.__version__}-py3-none-any.whl") as built:
        yield built


def use_from(site):
    """Where `foredraft.client` is found, and which other packages it imports."""
    file, packages = subprocess.check_output([sys.executable, "-I", "-c", USE, site], text=True).splitlines()
    return Path(file).relative_to(site), set(packages.split())


def test_it_holds_the_client_and_the_contract_and_no_file_of_the_full_distribution(wheel):
    sources = [file for folder in ("client", "protos") for file in (ROOT / folder).iterdir() if file.is_file()]
    names = ["__init__.py", "py.typed", *(file.relative_to(ROOT) for file in sources)]
    expected = {"foredraft_client.pth", *(f"foredraft_client/foredraft/{name}" for name in names)}
    assert {name for name in wheel.namelist() if ".dist-info/" not in name} == expected


def test_it_needs_only_grpc_and_protobuf_and_gives_way_to_the_full_distribution(wheel, tmp_path):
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
