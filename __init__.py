"""Speculative decoding that gives the very same tokens as the target model alone.

Whoever imports `foredraft.client` runs this file too, so it imports nothing of the server until `serve` is called.
"""

from contextlib import AbstractContextManager
from pkgutil import extend_path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from foredraft.tools.private_server import PrivateClient

__version__ = "0.1.0"
__all__ = ["__version__", "serve"]

if (
    __package__
):  # pytest imports this file as a plain module if the checkout's folder has a name such as foredraft-main.
    __path__ = extend_path(__path__, __name__)  # Parts of the package may be installed in another folder.


def serve(**settings: Any) -> AbstractContextManager["PrivateClient"]:
    """Runs a server for the length of a `with` block, on free ports of loopback, and gives a client of it.

    The settings are those of `foredraft serve`. The client's `base_url` is where the HTTP API is.

    >>> with foredraft.serve(target="HuggingFaceTB/SmolLM2-135M-Instruct") as client:
    ...     print(client.generate([{"role": "user", "content": "Hello"}]).text)
    """
    from foredraft.tools.private_server import private_server

    return private_server(settings)
