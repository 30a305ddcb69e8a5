"""`foredraft audit FILE`: have a target replay a receipt."""

import argparse
import base64
from contextlib import suppress
from pathlib import Path

from foredraft.cli import servers
from foredraft.client import load_receipt
from foredraft.cluster.api import signing
from foredraft.cluster.config import NO_DRAFTER
from foredraft.cluster.text_files import read_text
from foredraft.decoding.errors import ForedraftError
from foredraft.protos import decoder_pb2 as pb
from foredraft.text.repositories.names import at_revision, split_adapter
from foredraft.tools.audit import departures
from foredraft.tools.audit.verdict import Verdict
from foredraft.tools.files import check_outputs, save_report
from foredraft.tools.terminal import inert


def add_arguments(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--tolerance",
        type=float,
        metavar="X",
        help="how far logits may be off (default: not at all)",
    )
    group.add_argument(
        "--key", action="append", metavar="KEY", help="a public key that must have signed it: base64, or a PEM file"
    )


def run(arguments: argparse.Namespace) -> Verdict:
    check_outputs({"json": arguments.json}, {"receipt": arguments.receipt})
    receipt = load_receipt(arguments.receipt)
    trusted_keys = [key for given in arguments.key or () for key in _public_keys(given)]
    if arguments.server is None and arguments.config is None:
        arguments = argparse.Namespace(**vars(arguments) | _models_for(receipt, arguments))
    with servers.connect(arguments) as client:
        findings = client.audit(receipt, tolerance=arguments.tolerance, trusted_keys=trusted_keys)
    print(inert(departures.as_text(receipt, findings)))
    if arguments.json is not None:
        save_report(arguments.json, "receipt-audit", departures.as_json(findings), indent=2)
    return Verdict[findings.verdict.upper()]


def _models_for(receipt: pb.Receipt, arguments: argparse.Namespace) -> dict[str, str | None]:
    """The auditor's target, or else the one that the receipt names, with no drafter."""
    models = {"drafter": arguments.drafter or NO_DRAFTER}
    if arguments.target:
        return models
    if not receipt.target:
        raise ForedraftError("the receipt has no target")
    base, adapter = split_adapter(receipt.target)
    target = at_revision(base, arguments.revision or receipt.revision)
    return models | {"target": target, "revision": None, "lora": arguments.lora or receipt.adapter or adapter}


def _public_keys(given: str) -> list[bytes]:
    with suppress(ValueError):
        if len(key := base64.b64decode(given.strip(), validate=True)) == signing.PUBLIC_KEY_BYTES:
            return [key]
    return [signing.public_bytes(key) for key in signing.keys_in(read_text(Path(given)), given)]
