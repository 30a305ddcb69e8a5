"""`Sampling` declares each option once. What derives from that must follow it, and what cannot is held to it here."""

import re
from dataclasses import fields, replace
from math import inf, nan, nextafter
from pathlib import Path

import numpy as np
import pytest

from foredraft.cli.answer import read_options
from foredraft.cli.main import build_parser
from foredraft.client import Options
from foredraft.client.request import generate_request
from foredraft.cluster.api.checks import check_options
from foredraft.cluster.api.query import Query
from foredraft.cluster.config import Config
from foredraft.cluster.grpc.messages import read_query
from foredraft.cluster.http.completions.bodies import CompletionBody
from foredraft.cluster.http.completions.queries import completion_query
from foredraft.decoding.errors import FieldError, InvalidRequestError
from foredraft.decoding.request import BIAS_RANGE, SAMPLING_OPTIONS, Request, Sampling
from foredraft.models.sampling.sampler import Sampler
from foredraft.protos import decoder_pb2 as pb
from foredraft.tools.usage import flag

ROOT = Path(__file__).parents[2]
each_option = pytest.mark.parametrize(("name", "option"), SAMPLING_OPTIONS.items(), ids=list(SAMPLING_OPTIONS))


def unusual(option):
    """A value that is allowed and not neutral. float32 would round it."""
    return 3 if option.type is int else 0.3


def numbers_in(text):
    text = text.replace("2^64 − 1", str(2**64 - 1)).replace("−", "-")
    return {float(number) for number in re.findall(r"-?\d+(?:\.\d+)?(?:e-\d+)?", text)}


def bounds(allowed):
    return {float(bound) for bound in (allowed.low, allowed.high) if bound != inf} | ({0} if allowed.or_zero else set())


@each_option
def test_a_flag_the_client_and_both_fronts_carry_it_to_the_query(name, option):
    value = unusual(option)
    options = read_options(build_parser().parse_args(["generate", "x", flag(name), str(value)]))
    over_grpc = read_query(generate_request("x", options).SerializeToString())[1]
    over_http = completion_query(CompletionBody.parse(f'{{"prompt": "x", "{name}": {value}}}'.encode()))
    for query in (over_grpc, over_http):
        assert query.sampling == {name: value} and type(query.sampling[name]) is option.type


@each_option
def test_http_takes_only_its_type(name, option):
    for wrong in ('"1"', "true", *(["1.5"] if option.type is int else [])):
        with pytest.raises(FieldError, match=f"^{name}: "):
            CompletionBody.parse(f'{{"prompt": "x", "{name}": {wrong}}}'.encode())
    whole = completion_query(CompletionBody.parse(f'{{"prompt": "x", "{name}": 1}}'.encode()))
    assert type(whole.sampling[name]) is option.type  # A request's digest tells 1 from 1.0.


@each_option
def test_it_is_checked_up_to_its_very_bounds(name, option):
    def accepted(value):
        try:
            check_options(Query("x", sampling={name: value}), Config(), vocab_size=9)
        except InvalidRequestError as error:
            assert str(error).startswith(f"{name} must be ")
            return False
        return True

    def beyond(bound, direction):
        return bound + direction if option.type is int else nextafter(bound, direction * inf)

    low, high = option.range.low, option.range.high
    assert accepted(option.default) and accepted(beyond(low, 1)) and accepted(min(high, 10**30))
    assert accepted(low) != option.range.excludes_low
    assert not any(map(accepted, [beyond(low, -1), beyond(high, 1), nan, inf]))


def test_the_proto_and_the_client_have_these_options_and_no_others():
    names = {field.name for field in fields(Sampling)}
    assert set(pb.Sampling.DESCRIPTOR.fields_by_name) == names == {*SAMPLING_OPTIONS, "logit_bias"}
    assert names <= Options.__annotations__.keys()


@each_option
def test_the_proto_and_the_client_agree_on_its_type(name, option):
    field = pb.Sampling.DESCRIPTOR.fields_by_name[name]
    assert field.has_presence and (field.type == field.TYPE_DOUBLE) == (option.type is float)
    if option.range.high != inf:
        assert getattr(pb.Sampling(**{name: option.range.high}), name) == option.range.high
    assert Options.__annotations__[name] == option.type | None


def test_the_protos_comments_and_the_http_page_give_the_declared_ranges_and_defaults():
    message = re.search(r"message Sampling \{(.*?)\n\}", (ROOT / "protos/decoder.proto").read_text(), re.DOTALL)[1]
    comments = {name: comment for comment, name in re.findall(r"// (.*)\n.* (\w+) = \d+;", message)}
    table = re.findall(r"^\| (`.*?) \|(.*?)\|(.*?)\|$", (ROOT / "docs/http.md").read_text(), re.MULTILINE)
    rows = {name: row for names, *row in table for name in re.findall(r"`(\w+)`", names)}
    for name, option in SAMPLING_OPTIONS.items():
        values, default = rows[name]
        assert numbers_in(values) == bounds(option.range), name
        if name != "seed":  # Its range is its type's, and it is drawn where it is not given.
            allowed, _, neutral = comments[name].partition("Neutral:")
            assert numbers_in(allowed) == bounds(option.range), name
            assert numbers_in(neutral) == numbers_in(default) == {option.default}, name
    assert numbers_in(rows["logit_bias"][0]) == bounds(BIAS_RANGE) <= numbers_in(comments["logit_bias"])


@each_option
def test_the_other_pages_name_it(name, option):
    assert f"`{flag(name)}`" in (ROOT / "docs/cli.md").read_text()
    assert f"`{name}`" in (ROOT / "docs/grpc.md").read_text()
    assert name in (ROOT / "docs/sampler.md").read_text()


def scores_and_device_settings(sampling):
    sampler, text = Sampler(Request("", (0,), 9, sampling)), (0, 1, 1)
    processed = sampler.process(np.linspace(2, -2, 12, dtype=np.float32), text, ())
    return [processed.score(token) for token in range(12)], sampler.row_sampling(text, ())


@each_option
def test_the_sampler_acts_on_it_and_a_device_is_not_left_to_ignore_it(name, option):
    sampling = replace(Sampling(), **{name: unusual(option)})
    (neutral_scores, neutral_settings), (scores, settings) = map(scores_and_device_settings, (Sampling(), sampling))
    assert scores != neutral_scores
    assert settings != neutral_settings
    assert (-inf in scores) == (sampling != sampling.untruncated())
