"""The cache of compiled kernels may save time, but never fail a start, change a result or leave litter."""

import errno
import os
import subprocess
import sys

import pytest
from numba.core.caching import IndexDataCacheFile

from foredraft.cluster import loopback
from foredraft.models import jit


def triple(x):
    return 3 * x


def run_afresh(value=7):
    """The result, as a new process would get it, and whether the kernel came from the cache."""
    compiled = jit.kernel(triple)
    return compiled(value), bool(compiled.stats.cache_hits)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(jit, "CACHE_FOLDER", str(tmp_path))
    return tmp_path


@pytest.mark.parametrize(
    ("suffix", "damage"),
    [
        ("nbi", lambda data: b""),
        ("nbi", lambda data: data[:-20]),
        ("nbc", lambda data: b""),
        ("nbc", lambda data: data.replace(b"triple", b"tripod", 1)),  # Still a valid pickle.
    ],
    ids=["empty index", "short index", "empty code", "altered code"],
)
def test_a_damaged_entry_is_rebuilt(cache, suffix, damage):
    run_afresh()
    (path,) = cache.rglob(f"*.{suffix}")
    path.write_bytes(damage(path.read_bytes()))
    assert [run_afresh(), run_afresh()] == [(21, False), (21, True)]


def test_the_code_of_another_signature_is_not_run(cache):
    """Two processes that compile at once can give their entries the same number."""
    run_afresh(7), run_afresh(0.5)
    for_integers, for_floats = sorted(cache.rglob("*.nbc"))
    for_floats.write_bytes(for_integers.read_bytes())
    assert run_afresh(0.5) == (1.5, False)


def test_a_full_disk_only_costs_the_next_start_its_time(cache, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(IndexDataCacheFile, "_open_for_write", full)
    assert run_afresh() == (21, False)


@pytest.fixture
def no_home(tmp_path, monkeypatch):
    """Not even root can make a folder in it."""
    monkeypatch.setenv("HOME", os.devnull)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)


def test_with_no_writable_home_a_servers_processes_share_its_temporary_folder(no_home, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", loopback.private_environment(tmp_path, "127.0.0.1"))
    assert jit._cache_folder() == jit._cache_folder() == str(tmp_path / ".cache" / "foredraft" / jit.SOURCE_DIGEST)


def test_with_no_writable_home_any_other_process_leaves_nothing_even_if_it_is_killed(no_home, tmp_path):
    script = tmp_path / "script.py"
    script.write_text("import os, foredraft.models.jit as jit\nos._exit(jit.kernel(lambda x: 3 * x)(7))")
    ended = subprocess.run([sys.executable, script], env=os.environ | {"TMPDIR": str(tmp_path)}, capture_output=True)
    assert (ended.returncode, list(tmp_path.iterdir())) == (21, [script])
    assert b"set XDG_CACHE_HOME" in ended.stderr
