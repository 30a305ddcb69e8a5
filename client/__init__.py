"""The Python client. It imports neither torch nor Ray.

>>> with Client("127.0.0.1:9000") as client:
...     for reply in client.stream([{"role": "user", "content": "Hello"}], temperature=0.7, seed=1):
...         print(reply.text, end="")
"""

from foredraft.client.clients import AsyncClient, Client
from foredraft.client.errors import (
    AuthenticationError,
    ChangedModelError,
    ClientError,
    DeadlineError,
    InvalidRequestError,
    OverloadedError,
    ReceiptError,
    ServerError,
    UnavailableError,
)
from foredraft.client.findings import Departure, Findings
from foredraft.client.receipts import load_receipt, save_receipt
from foredraft.client.reply import Reply
from foredraft.client.request import Input, Messages, Options

__all__ = [
    "AsyncClient",
    "AuthenticationError",
    "ChangedModelError",
    "Client",
    "ClientError",
    "DeadlineError",
    "Departure",
    "Findings",
    "Input",
    "InvalidRequestError",
    "Messages",
    "Options",
    "OverloadedError",
    "ReceiptError",
    "Reply",
    "ServerError",
    "UnavailableError",
    "load_receipt",
    "save_receipt",
]
