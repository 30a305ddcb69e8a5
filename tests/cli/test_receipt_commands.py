import json

from foredraft.cli.audit import replay
from foredraft.cli.main import build_parser
from foredraft.protos import decoder_pb2 as pb


def test_the_exit_status_tells_the_verdicts_and_an_error_apart(foredraft, server, tmp_path):
    path, report, where = tmp_path / "receipt.json", tmp_path / "report.json", ("--server", server.grpc_address)
    flags = ("naïve", "--seed", 2, "--max-tokens", 40, "--ignore-eos", "--top-k", 5, "--receipt", path, *where)

    assert foredraft("generate", *flags, "--rule", "rejection").status == 0
    assert foredraft("audit", path, *where).status == 4

    assert foredraft("generate", *flags).status == 0
    passed = foredraft("audit", path, *where)
    assert passed.status == 0 and "consistent: 40 of 40 tokens" in passed.out and "check: exact" in passed.out

    receipt = json.loads(path.read_text())
    honest, receipt["token_ids"][11] = receipt["token_ids"][11], 0
    path.write_text(json.dumps(receipt))
    failed = foredraft("audit", path, "--json", report, *where)
    assert failed.status == 3 and failed.out.splitlines()[1].startswith("  token 11 is '<|start|>', where")
    first = json.loads(report.read_text())["departures"][0]
    assert (first["position"], first["pick_id"], first["margin"], first["excuse"]) == (11, honest, None, "none")

    assert "would overwrite" in foredraft("audit", path, "--json", path, *where).err
    path.write_text(json.dumps(receipt)[:-9])
    damaged = foredraft("audit", path, *where)
    assert (damaged.status, damaged.out) == (1, "") and "not valid JSON" in damaged.err


def test_a_failed_generation_leaves_the_receipts_path_alone(foredraft, server, tmp_path):
    (old := tmp_path / "old.json").write_text("earlier")
    for path in (old, tmp_path / "new.json"):
        assert foredraft("generate", "x", "--top-p", 7, "--receipt", path, "--server", server.grpc_address).status == 1
    assert list(tmp_path.iterdir()) == [old] and old.read_text() == "earlier"
    refused = foredraft("generate", "x", "--receipt", tmp_path / "no" / "r.json", "--server", server.grpc_address)
    assert (refused.status, refused.out) == (1, "") and "cannot write" in refused.err


def test_an_audit_fetches_what_the_receipt_names_unless_the_auditor_names_a_target():
    receipt = pb.Receipt(target="org/model@main:Q8_0", revision="abc", adapter="org/lora@def")

    def models(*flags):
        return replay._models_for(receipt, build_parser().parse_args(["audit", "receipt.json", *flags]))

    assert models() == {"target": "org/model@abc:Q8_0", "revision": None, "lora": "org/lora@def", "drafter": "none"}
    assert models("--target", "org/large") == {"drafter": "none"}
