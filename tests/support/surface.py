"""Everything public, one fact a line. A release saves its lines, and every later one must still have them all.

In tests/: python -m support.surface > compatibility/VERSION/surface.txt
"""

import argparse
import dataclasses
import inspect
from types import SimpleNamespace
from typing import Literal, get_args, get_origin

from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
from pydantic import BaseModel
from ray.util.metrics import Metric

from foredraft import client
from foredraft.cli.main import build_parser
from foredraft.cluster.auth import ApiKey
from foredraft.cluster.config import Config
from foredraft.cluster.metrics import Metrics
from foredraft.cluster.openai.app import build_app
from foredraft.cluster.openai.bodies import ChatBody, CompletionBody
from foredraft.protos import decoder_pb2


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
            yield from fields(path, field.annotation)
    else:
        for inner in get_args(annotation):
            yield from fields(prefix, inner)


def http():
    paths = build_app(SimpleNamespace(), ApiKey(None)).openapi()["paths"]
    yield from (f"http {method.upper()} {path}" for path, methods in paths.items() for method in methods)
    yield from fields("http chat", ChatBody)
    yield from fields("http completions", CompletionBody)


def python():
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


def metrics():
    for metric in vars(Metrics()).values():
        if isinstance(metric, Metric):
            kind = next(base.__name__ for base in type(metric).__mro__ if base.__module__.startswith("ray."))
            yield f"metric {metric.info['name']}: {kind}"
            yield from (f"metric {metric.info['name']} by {label}" for label in metric.info["tag_keys"])


def surface():
    return {*proto(contract()), *flags(), *fields("setting", Config), *http(), *python(), *metrics()}


if __name__ == "__main__":
    print(*sorted(surface()), sep="\n")
