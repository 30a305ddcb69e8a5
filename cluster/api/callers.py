"""From a call's headers to its tenant."""

from dataclasses import replace
from pathlib import Path

from foredraft.cluster.api.auth import ApiKey, digest, offered_keys
from foredraft.cluster.api.tenants import DEFAULT_TENANT, Tenant, read_tenants
from foredraft.cluster.api.watched_file import WatchedFile


class Callers:
    """The keys of a file, if there is one, and beside them the one from the environment."""

    def __init__(self, api_key: ApiKey, keys_file: str | None) -> None:
        self._api_key = api_key
        self._file = WatchedFile(Path(keys_file), read_tenants) if keys_file else None

    def identify(self, authorization_header: str | None, api_key_header: str | None = None) -> Tenant | None:
        """The tenant that these headers have a key of, or None if the call must be refused."""
        if self._file is None:
            return DEFAULT_TENANT if self._api_key.admits(authorization_header, api_key_header) else None
        tenants = self._file.content
        # The time of a lookup depends on a digest, which tells nothing about a key.
        found = [tenants.get(digest(key)) for key in offered_keys(authorization_header, api_key_header)]
        if self._api_key.required and self._api_key.admits(authorization_header, api_key_header):
            found.append(DEFAULT_TENANT)
        tenant = next(filter(None, found), None)
        among = len({each.name for each in tenants.values()}) + self._api_key.required
        return replace(tenant, among=among) if tenant else None
