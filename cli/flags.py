"""Parsers for the values of flags."""

import argparse
from collections.abc import Callable
from typing import TypeVar

from foredraft.cluster.addresses import TLS_PREFIX, split_address

Number = TypeVar("Number", int, float)


def host_and_port(text: str) -> str:
    if split_address(text.removeprefix(TLS_PREFIX)) is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not HOST:PORT, such as 127.0.0.1:9000")
    return text


def ranged(kind: type[Number], low: Number, high: Number) -> Callable[[str], Number]:
    def parse(text: str) -> Number:
        try:
            if low <= (value := kind(text)) <= high:
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not a {'whole ' * (kind is int)}number from {low} to {high}")

    return parse


def listed(parse: Callable[[str], float]) -> Callable[[str], list[float]]:
    return lambda text: [parse(item) for item in text.removesuffix(",").split(",")]


def distinct(lists: list[list[Number]]) -> list[Number]:
    return list(dict.fromkeys(value for values in lists for value in values))
