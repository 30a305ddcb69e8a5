"""Everything public, one fact a line. A release saves its lines, and every later one must still have them all.

In tests/: python -m support.surface > compatibility/VERSION/surface.txt
"""

import argparse
import asyncio
import dataclasses
import inspect
from types import SimpleNamespace
from typing import Literal, get_args, get_origin, get_type_hints
from unittest import mock

import fastapi
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
from pydantic import BaseModel
from ray.util.metrics import Metric

import foredraft
from foredraft import client
from foredraft.cli.main import build_parser
from foredraft.cluster.api.auth import ApiKey
from foredraft.cluster.api.query import Query
from foredraft.cluster.config import Config
from foredraft.cluster.http.anthropic.bodies import CountTokensBody, MessagesBody
from foredraft.cluster.http.app import build_app
from foredraft.cluster.http.audit_routes import AuditBody
from foredraft.cluster.http.completions.bodies import ChatBody, CompletionBody
from foredraft.cluster.http.completions.choices import ChatChoice, TextChoice
from foredraft.cluster.http.completions.completion import Completion
from foredraft.cluster.http.probes import DetokenizeBody, TokenizeBody
from foredraft.cluster.http.receipts import Receipts
from foredraft.cluster.http.responses.bodies import ResponsesBody
from foredraft.cluster.telemetry import request_log
from foredraft.cluster.telemetry.metrics import Metrics
from foredraft.decoding.request import Request
from foredraft.protos import decoder_pb2
from foredraft.tools.audit.causes import Effect
from foredraft.tools.bench import comparison
from foredraft.tools.bench import plan as bench_plan
from foredraft.tools.bench.records import Batch
from foredraft.tools.pair import figures
from foredraft.tools.pair.ranking import Contest, Standing
from foredraft.tools.pair.records import Results
from support import vocabularies
from support.scripted_engine import scripted_service


def contract():
    return FileDescriptorProto.FromString(decoder_pb2.DESCRIPTOR.serialized_pb)


def proto(file):
    """Names count as well as numbers: generated code and stored receipts use them."""
    for service in file.service:
        for rpc in service.method:
            takes, gives = ("stream " * rpc.client_streaming, "stream " * rpc.server_streaming)
            yield f"proto {file.package}.{service.name}/{rpc.name}({takes}{rpc.input_type}) {gives}{rpc.output_type}"
    yield from _definitions(file.package, file.message_type, file.enum_type)


def _definitions(scope, messages, enums):
    for enum in enums:
        yield from (f"proto {scope}.{enum.name}.{value.name} = {value.number}" for value in enum.value)
    for message in messages:
        yield f"proto {(name := f'{scope}.{message.name}')}"
        for field in message.field:
            kind = field.type_name or FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()
            if field.proto3_optional:
                kind = f"optional {kind}"
            elif field.HasField("oneof_index"):
                kind = f"{kind} in {message.oneof_decl[field.oneof_index].name}"
            elif field.label == field.LABEL_REPEATED:
                kind = f"repeated {kind}"
            yield f"proto {name}.{field.name} = {field.number}: {kind}"
        yield from _definitions(name, message.nested_type, message.enum_type)


def flags():
    (commands,) = (each for each in build_parser()._actions if isinstance(each, argparse._SubParsersAction))
    for command, parser in commands.choices.items():
        for action in parser._actions:
            for name in action.option_strings or [action.dest]:
                yield f"command {command} {name}"
                yield from (f"command {command} {name} {choice}" for choice in action.choices or ())


def fields(prefix, annotation):
    """Of a pydantic model, with those of the models within it and the words that a field can be."""
    if get_origin(annotation) is Literal:
        yield from (f"{prefix} {word}" for word in get_args(annotation))
    elif inspect.isclass(annotation) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield (path := f"{prefix} {field.alias or name}")
            yield from [] if field.is_required() else [f"{path} is optional"]
            yield from fields(path, field.annotation)
    else:
        for inner in get_args(annotation):
            yield from fields(prefix, inner)


def http():
    paths = build_app(SimpleNamespace(config=Config()), ApiKey(None)).openapi()["paths"]
    yield from (f"http {method.upper()} {path}" for path, methods in paths.items() for method in methods)
    yield from fields("http chat", ChatBody)
    yield from fields("http completions", CompletionBody)
    yield from fields("http responses", ResponsesBody)
    yield from fields("http messages", MessagesBody)
    yield from fields("http count_tokens", CountTokensBody)
    yield from fields("http tokenize", TokenizeBody)
    yield from fields("http detokenize", DetokenizeBody)
    yield from fields("http audit", AuditBody)


def http_replies():
    tokenizer = vocabularies.byte_level()

    async def whole(new_choice):
        service, query = scripted_service(tokenizer, "hi"), Query("go", logprobs=1)
        receipts = Receipts(service, fastapi.Request({"type": "http", "path": "/"}), b"", query)
        async with service.open(query) as reply:
            return await Completion(reply, "tiny", new_choice, receipts).whole()

    for route, new_choice in (
        ("chat", lambda: ChatChoice(False)),
        ("completions", lambda: TextChoice(tokenizer, True)),
    ):
        reply = asyncio.run(whole(new_choice))
        yield f"http {route} reply guarantee {reply['guarantee']}"
        for part in ("", "usage", "speculation"):
            yield from (f"http {route} reply {part} {key}".replace("  ", " ") for key in reply.get(part, reply))


def log_keys():
    record = request_log.RequestRecord(Request("", (0,), 1), "", opened=0.0, tenant="default")
    with mock.patch.object(request_log, "_log") as log:
        request_log.log_request(record, request_log.Outcome.COMPLETED, now=1.0)
        request_log.log_refusal("overloaded", "default")
    yield from (f"log {key}" for call in log.call_args_list for key in call.kwargs)


def report_keys(prefix, annotation):
    """The reports are these dataclasses, written out."""
    if dataclasses.is_dataclass(annotation):
        for name, kind in get_type_hints(annotation).items():
            yield f"{prefix} {name}"
            yield from report_keys(f"{prefix} {name}", kind)
    for inner in get_args(annotation):
        yield from report_keys(prefix, inner)


def reports():
    parts = {
        "bench plan": bench_plan.Plan,
        "bench rows": comparison.Row,
        "bench batches": Batch,
        "pair": Results,
        "pair rows": figures.Row,
        "ranking plan": Contest,
        "ranking standings": Standing,
        "endpoint-audit effects": Effect,
    }
    for name, kind in parts.items():
        yield from report_keys(f"report {name}", kind)


def python():
    yield from (f"python foredraft.{name}" for name in foredraft.__all__)
    for name in client.__all__:
        yield f"python {name}"
        thing = getattr(client, name)
        if inspect.isfunction(thing):
            yield from _parameters(name, thing)
        elif thing is client.Options:
            yield from (f"python Options[{option}]" for option in thing.__annotations__)
        elif dataclasses.is_dataclass(thing):
            properties = [each for each, _ in inspect.getmembers(thing, lambda member: isinstance(member, property))]
            yield from (f"python {name}.{each}" for each in [*thing.__annotations__, *properties])
        elif inspect.isclass(thing) and issubclass(thing, Exception):
            yield from (f"python {name} is a {base.__name__}" for base in thing.__mro__[1:-2])
        elif inspect.isclass(thing):
            for method, function in inspect.getmembers(thing, inspect.isfunction):
                if method == "__init__" or not method.startswith("_"):
                    yield from _parameters(f"{name}.{method}", function)


def _parameters(name, function):
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        yield f"python {name}({each.name}" + (f" at {place})" if each.kind is each.POSITIONAL_OR_KEYWORD else ")")
        yield from [] if each.default is each.empty else [f"python {name}({each.name}) is optional"]


def metrics():
    for metric in vars(Metrics()).values():
        if isinstance(metric, Metric):
            kind = next(base.__name__ for base in type(metric).__mro__ if base.__module__.startswith("ray."))
            yield f"metric {metric.info['name']}: {kind}"
            yield from (f"metric {metric.info['name']} by {label}" for label in metric.info["tag_keys"])


def surface():
    offered = {*proto(contract()), *flags(), *fields("setting", Config), *http(), *python()}
    return offered | {*http_replies(), *metrics(), *log_keys(), *reports()}


if __name__ == "__main__":
    print(*sorted(surface()), sep="\n")
