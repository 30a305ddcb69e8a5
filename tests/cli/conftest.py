import io
import logging
import signal
from types import SimpleNamespace

import pytest

from foredraft.cli.main import main


@pytest.fixture
def foredraft(capsys, monkeypatch):
    """Runs the command in this process, and undoes what it sets for the whole of one."""
    monkeypatch.delenv("FOREDRAFT_API_KEY", raising=False)
    monkeypatch.setattr(logging.getLogger("foredraft"), "handlers", [])
    on_sigterm = signal.getsignal(signal.SIGTERM)

    def run(*arguments, stdin=""):
        monkeypatch.setattr(
            "sys.stdin", io.TextIOWrapper(io.BytesIO(stdin.encode() if isinstance(stdin, str) else stdin))
        )
        try:
            status = main([*map(str, arguments)])
        except SystemExit as exit:
            status = exit.code
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    yield run
    signal.signal(signal.SIGTERM, on_sigterm)
