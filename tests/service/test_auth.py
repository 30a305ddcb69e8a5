import pickle

import pytest

from foredraft.cluster.api.auth import API_KEY_VARIABLE, ApiKey
from foredraft.decoding.errors import StartupError


def test_no_key_means_open(monkeypatch):
    monkeypatch.delenv(API_KEY_VARIABLE, raising=False)
    key = ApiKey.from_environment()
    assert not key.required
    assert key.admits(None)


@pytest.mark.parametrize("value", ["", " \n", "sécret"])
def test_an_unusable_key_stops_the_start(monkeypatch, value):
    monkeypatch.setenv(API_KEY_VARIABLE, value)
    with pytest.raises(StartupError, match=API_KEY_VARIABLE):
        ApiKey.from_environment()


def test_only_the_bearer_of_the_key_is_admitted(monkeypatch):
    monkeypatch.setenv(API_KEY_VARIABLE, "sesame\n")
    key = ApiKey.from_environment()
    assert key.required
    assert all(map(key.admits, ["Bearer sesame", "bearer  sesame"]))
    assert not any(map(key.admits, [None, "", "sesame", "Basic sesame", "Bearer sesam", "Bearer sesamé\udcff"]))
    assert b"sesame" not in pickle.dumps(key)
