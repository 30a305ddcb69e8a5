"""Speculative decoding that gives the very same tokens as the target model alone.

Whoever imports `foredraft.client` runs this file too, so it imports nothing of the server until `serve` is called.
"""

from contextlib import AbstractContextManager
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from foredraft.tools.private_server import PrivateClient

__version__ = "0.2.0"
__all__ = ["__version__", "serve"]


def serve(**settings: Any) -> AbstractContextManager["PrivateClient"]:
    """Runs a server for the length of a `with` block, on free ports of loopback, and gives a client of it.

    The settings are those of `foredraft serve`. The client's `base_url` is where the HTTP API is.

    >>> with foredraft.serve(target="HuggingFaceTB/SmolLM2-135M-Instruct") as client:
    ...     print(client.generate([{"role": "user", "content": "Hello"}]).text)
    """
    if find_spec("foredraft.tools") is None:
        raise ImportError("foredraft.serve needs all of Foredraft, and only foredraft-client is installed")
    from foredraft.tools.private_server import private_server

    return private_server(settings)
