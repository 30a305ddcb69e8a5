import runpy
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[2] / "benchmarks"


@pytest.mark.parametrize("script", sorted(FOLDER.glob("*.py")), ids=lambda path: path.stem)
def test_a_script_finds_all_that_it_imports(script, monkeypatch):
    """Nothing else runs them, and mypy does not read them."""
    monkeypatch.syspath_prepend(FOLDER)
    assert runpy.run_path(str(script))["__doc__"]
