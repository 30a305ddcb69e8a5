"""`foredraft audit FILE`: have a target replay a receipt."""

import argparse

from foredraft.cli import servers
from foredraft.client import load_receipt
from foredraft.cluster.config import NO_DRAFTER
from foredraft.decoding.errors import ForedraftError
from foredraft.tools.audit import departures
from foredraft.tools.audit.verdict import Verdict
from foredraft.tools.files import check_outputs, save_report
from foredraft.tools.terminal import inert


def add_arguments(group: argparse._ActionsContainer) -> None:
    group.add_argument(
        "--tolerance",
        type=float,
        metavar="X",
        help="how far logits may be off (default: not at all, if the fingerprints are equal)",
    )


def run(arguments: argparse.Namespace) -> Verdict:
    check_outputs({"json": arguments.json}, {"receipt": arguments.receipt})
    receipt = load_receipt(arguments.receipt)
    if arguments.server is None and arguments.config is None:  # The target that the receipt names, alone.
        defaults = {"target": arguments.target or receipt.target, "drafter": arguments.drafter or NO_DRAFTER}
        if not defaults["target"]:
            raise ForedraftError("the receipt has no target")
        arguments = argparse.Namespace(**vars(arguments) | defaults)
    with servers.connect(arguments) as client:
        findings = client.audit(receipt, tolerance=arguments.tolerance)
    print(inert(departures.as_text(receipt, findings)))
    if arguments.json is not None:
        save_report(arguments.json, "receipt-audit", departures.as_json(findings), indent=2)
    return Verdict[findings.verdict.upper()]
