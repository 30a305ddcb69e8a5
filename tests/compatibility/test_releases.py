"""Each folder here holds what a release offered, and files as its users stored them. None is ever edited.

tests/server/test_real_pair.py audits the receipts, since that takes their model.
"""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
import yaml
from ray._common.utils import import_attr
from ray.serve.config import gRPCOptions
from ray.serve.schema import ServeDeploySchema

from foredraft import client
from foredraft.cli import settings
from foredraft.cli.main import build_parser
from foredraft.cluster.api.tenants import digest, read_tenants
from foredraft.cluster.config import Config
from foredraft.tools.audit.samples import read_samples
from foredraft.tools.batch.jobs import read_jobs
from foredraft.tools.batch.journal import open_journal
from foredraft.tools.pair.figures import summarize
from foredraft.tools.pair.records import read_results
from support import surface

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.txt"))
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def stored(file_name):
    """Of a kind that not every release had."""
    return [release / file_name for release in RELEASES if (release / file_name).exists()]


def offered(release, start=""):
    return {line for line in (release / "surface.txt").read_text().splitlines() if line.startswith(start)}


@each_release
def test_all_that_was_offered_is_still_there(release):
    assert sorted(offered(release) - surface.surface()) == []


def named(items, name):
    return next(item for item in items if item.name == name)


def field(file, message, name):
    return named(named(file.message_type, message).field, name)


@pytest.mark.parametrize(
    "change",
    [
        lambda file: named(file.message_type, "Usage").field.pop(0),
        lambda file: setattr(field(file, "Usage", "cached_tokens"), "number", 9),
        lambda file: setattr(field(file, "Usage", "cached_tokens"), "name", "reused_tokens"),
        lambda file: setattr(seed := field(file, "Sampling", "seed"), "type", seed.TYPE_UINT32),
        lambda file: setattr(stop := field(file, "Stopping", "stop"), "label", stop.LABEL_OPTIONAL),
        lambda file: setattr(field(file, "Sampling", "top_k"), "proto3_optional", False),
        lambda file: setattr(field(file, "GenerateRequest", "model"), "oneof_index", 0),
        lambda file: setattr(named(file.enum_type, "Mode").value[1], "number", 7),
        lambda file: setattr(named(file.service[0].method, "Generate"), "server_streaming", True),
        lambda file: setattr(file, "package", "foredraft.v2"),
    ],
    ids=["removed", "renumbered", "renamed", "retyped", "single", "presence", "oneof", "enum", "stream", "package"],
)
def test_a_breaking_change_to_the_proto_is_noticed(change):
    file, released = surface.contract(), offered(RELEASES[0], "proto ")
    named(file.message_type, "Tokens").field.add(name="added", number=99, type="TYPE_BOOL")
    assert released < set(surface.proto(file))
    change(file)
    assert released - set(surface.proto(file))


@each_release
def test_a_config_opens_whole(release):
    written = yaml.safe_load((release / "server.yaml").read_text())
    assert {f"setting {name}" for name in written} == {
        " ".join(line.split()[:2]) for line in offered(release, "setting")
    }
    config = settings.read(build_parser().parse_args(["serve", "--config", str(release / "server.yaml")]))
    assert config.model_dump(mode="json", include=set(written)) == written


@each_release
def test_a_serve_config_builds(release):
    schema = ServeDeploySchema.model_validate(yaml.safe_load((release / "serve.yaml").read_text()))
    (application,) = schema.applications
    assert gRPCOptions(**schema.grpc_options.model_dump()).grpc_servicer_func_callable
    assert import_attr(application.import_path)(Config(**application.args))


@each_release
def test_a_receipt_opens_whole(release, tmp_path):
    client.save_receipt(client.load_receipt(release / "receipt.json"), tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_bytes()) == json.loads((release / "receipt.json").read_bytes())


@each_release
def test_saved_samples_open_whole(release):
    header, records = read_samples(release / "samples.jsonl")
    written = [json.loads(line) for line in (release / "samples.jsonl").read_text().splitlines()]
    assert written[0].items() <= header.model_dump().items()
    for line, record in zip(sorted(written[1:], key=lambda line: line["index"]), records, strict=True):
        assert line.items() <= record.model_dump().items()


@each_release
def test_a_saved_pair_gives_the_same_figures(release):
    written, results = json.loads((release / "pair.json").read_text()), read_results(release / "pair.json")
    for reply, read in zip(written["replies"], results.replies, strict=True):
        assert reply.items() <= asdict(read).items()
    assert [row.speedup for row in summarize(results)] == pytest.approx([row["speedup"] for row in written["rows"]])


@pytest.mark.parametrize("path", stored("keys.yaml"), ids=lambda path: path.parent.name)
def test_a_file_of_keys_opens_whole(path):
    tenants = read_tenants(path.read_text(), path.name)
    for name, written in yaml.safe_load(path.read_text()).items():
        keys = written.pop("key")
        for key in [keys] if isinstance(keys, str) else keys:
            assert (written | {"name": name}).items() <= asdict(tenants[digest(key)]).items()


@pytest.mark.parametrize("path", stored("batch-results.jsonl"), ids=lambda path: path.parent.name)
def test_a_batch_is_resumed_with_no_line_sent_again(path, tmp_path):
    output = Path(shutil.copy(path, tmp_path))
    with open_journal(output, read_jobs(path.with_name("batch-requests.jsonl"))) as journal:
        assert journal.done and not journal.pending()
    assert output.read_bytes() == path.read_bytes()
