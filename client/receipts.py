"""Receipts: completing the server's part, and the file format that docs/receipts.md defines."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from foredraft.client.errors import ReceiptError
from foredraft.protos import decoder_pb2 as pb
from foredraft.protos.receipts import as_json, from_json, record_reply, record_request


def complete(
    request: pb.GenerateRequest, pieces: Sequence[pb.GenerateResponse], tokens: pb.GenerateResponse | pb.Progress
) -> None:
    """Adds what was sent and all that was received of a choice to the receipt on the last of its messages."""
    last = pieces[-1]
    receipt = last.receipt
    record_request(receipt, request)
    record_reply(receipt, pieces)
    receipt.index, receipt.finish_reason = last.index, last.finish_reason
    receipt.token_ids[:], receipt.origins[:] = tokens.token_ids, tokens.origins


def save_receipt(receipt: pb.Receipt, path: str | os.PathLike[str]) -> None:
    lines = (f'  "{name}": {json.dumps(value, ensure_ascii=False)}' for name, value in as_json(receipt).items())
    try:
        Path(path).write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
    except OSError as error:
        raise ReceiptError(f"cannot write {path}: {error.strerror}") from None


def load_receipt(path: str | os.PathLike[str]) -> pb.Receipt:
    """Reads a receipt and checks its form. Whether the content is complete and true is for `audit` to say."""
    try:
        fields = json.loads(Path(path).read_bytes(), object_pairs_hook=_without_repeats)
    except OSError as error:
        raise ReceiptError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise ReceiptError(f"{path} is not UTF-8 or UTF-16 text") from None
    except (ValueError, RecursionError) as error:
        raise ReceiptError(f"{path} is not valid JSON: {error}") from None
    try:
        return from_json(fields)
    except ValueError as error:
        raise ReceiptError(f"{path} {error}") from None


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """Refuses a key that is there twice: a person could read one text while the audit passed the other."""
    seen: set[str] = set()
    for name, _ in pairs:
        if (plain := name.replace("_", "").lower()) in seen:  # Protobuf takes top_k and topK for the same field.
            raise ValueError(f"the key {name!r:.60} is there twice")
        seen.add(plain)
    return dict(pairs)
