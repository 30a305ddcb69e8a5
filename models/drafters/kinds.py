"""From a drafter's name to the code of its kind. Each draws on hints as well."""

import sys
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

from foredraft.decoding.drafter.planner import Planner, Step
from foredraft.decoding.pages import PagePool
from foredraft.models.drafters.source import DraftSource, Setting
from foredraft.models.program.taps import Taps
from foredraft.text.configs.drafters import Kind
from foredraft.text.hub import kind_of

# Each has `open_drafter`, and `taps` if its kind reads features.
_MODULES = {
    Kind.MODEL: "small_model",
    Kind.BLOCK: "block.drafter",
    Kind.D3D: "d3d.drafter",
    Kind.EAGLE3: "heads.eagle3",
    Kind.MTP: "heads.mtp",
}


class HintsOnly:
    page_bytes = 0

    def start(self, setting: Setting) -> Planner:
        return Planner(PagePool(0), None, sys.maxsize, setting.make_sampler, setting.incarnation)

    def propose(self, step: Step, background: bool, meanwhile: Callable[[], None]) -> list[Any]:
        raise AssertionError("a planner with no model plans no step")


def open_drafter(name: str | None, target: str, device: str, threads: int) -> DraftSource:
    return HintsOnly() if name is None else _module_of(name).open_drafter(name, target, device, threads)


def taps_of(drafter: str | None, target: str) -> Taps | None:
    """What the target must compute for this drafter besides its logits, if anything."""
    return _module_of(drafter).taps(drafter, target) if drafter and kind_of(drafter).reads_features else None


def _module_of(name: str) -> ModuleType:
    return import_module(f"foredraft.models.drafters.{_MODULES[kind_of(name)]}")
