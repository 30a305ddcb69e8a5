"""The certificate that a server's ports present."""

import datetime
import os
import ssl
from pathlib import Path
from typing import NamedTuple

from cryptography import x509

from foredraft.decoding.errors import StartupError

# Serve's gRPC proxy takes no certificate from its options, so ours reads these.
CERTIFICATE_VARIABLE, KEY_VARIABLE = "FOREDRAFT_TLS_CERT_FILE", "FOREDRAFT_TLS_KEY_FILE"
# OpenSSL's reasons.
_OF_ANOTHER_KEY = ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED")  # The second is for a key of another algorithm.
_TOO_WEAK = ("EE_KEY_TOO_SMALL", "CA_KEY_TOO_SMALL", "CA_MD_TOO_WEAK")


class Certificate(NamedTuple):
    """Two PEM files."""

    chain_file: str  # The server's own certificate first.
    key_file: str

    @classmethod
    def from_environment(cls) -> "Certificate | None":
        files = os.environ.get(CERTIFICATE_VARIABLE), os.environ.get(KEY_VARIABLE)
        if any(files) and not all(files):
            raise StartupError(f"{CERTIFICATE_VARIABLE} and {KEY_VARIABLE} go together")
        return cls(files[0], files[1]) if files[0] and files[1] else None

    def context(self) -> ssl.SSLContext:
        """A server's context, or a `StartupError` that says what is wrong with the files."""
        for file in self:
            if not (Path(file).is_file() and os.access(file, os.R_OK)):
                raise StartupError(f"cannot read {file}")
        try:
            own = x509.load_pem_x509_certificate(Path(self.chain_file).read_bytes())
        except ValueError:
            raise StartupError(f"{self.chain_file} holds no PEM certificate, or a damaged one") from None
        if own.not_valid_after_utc < datetime.datetime.now(datetime.UTC):
            raise StartupError(f"the certificate in {self.chain_file} expired on {own.not_valid_after_utc:%Y-%m-%d}")
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(*self, password="")  # With none, OpenSSL would ask the terminal.
        except ssl.SSLError as error:
            if error.reason in _OF_ANOTHER_KEY:
                raise StartupError(f"{self.key_file} is not the key of the certificate in {self.chain_file}") from None
            if error.reason in _TOO_WEAK:
                raise StartupError(f"{self.chain_file} has too weak a key or signature: {error.reason}") from None
            raise StartupError(f"{self.key_file} holds no PEM key, or one that needs a password") from None
        return context
