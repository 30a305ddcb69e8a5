"""The attention and the mask that transformers' layers call, in place of its own, while a pass runs.

Neither restates a model's arithmetic. The mask is the model's own rule, evaluated at each segment's true positions, so
windows and chunks need no code here. The attention is the model's own eager function, given a segment's keys and values
from the pages, so sinks and soft caps need none either. Whatever would get around these two is refused.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn, cast

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from foredraft.decoding.batch import PAGE_SIZE
from foredraft.models.backends.torch.functions import Span

IMPLEMENTATION = "foredraft"  # The name under which transformers knows the two.
# What an attention function may be given: these hold for every row alike, or eager attention does not read them.
_KNOWN_ARGUMENTS = frozenset(
    {"scaling", "dropout", "softcap", "s_aux", "sliding_window", "is_causal", "position_ids", "use_cache"}
    | {"output_attentions", "output_hidden_states", "output_router_logits", "return_dict", "logits_to_keep"}
)
_MOST_SCORES = 2**25  # Eager attention holds [heads, rows, keys] at once, so a long prompt's rows go in blocks.


class UnpageableError(Exception):
    """The model does something that pages cannot follow. The message says what, and begins with 'it' or 'its'."""


class Plane(NamedTuple):
    """The cache of one call of attention in a pass. A layer may make several."""

    module: torch.nn.Module
    keys: torch.Tensor  # [slots, heads, key size]
    values: torch.Tensor  # [slots, heads, value size]

    def resized(self, pages: int) -> "Plane":
        """An empty plane of the same kind."""
        return Plane(self.module, *(old.new_empty(pages * PAGE_SIZE, *old.shape[1:]) for old in self[1:]))

    def write(self, span: Span, keys: torch.Tensor, values: torch.Tensor) -> None:
        """Fills a forked page, and stores a segment's part of the pass's `keys` and `values`."""
        for stored, new in ((self.keys, keys), (self.values, values)):
            if span.fork:
                pages, (source, target) = stored.unflatten(0, (-1, PAGE_SIZE)), span.fork
                pages[target] = pages[source]
            stored[span.slots[span.start :]] = new[span.rows]

    def read(self, slots: torch.Tensor) -> list[torch.Tensor]:
        """The keys and the values there, each as float32 [1, heads, slots, size]."""
        return [stored.index_select(0, slots).float().transpose(0, 1)[None] for stored in (self.keys, self.values)]


@dataclass
class Pass:
    """What attention needs to know of the pass that is running."""

    spans: Sequence[Span]
    positions: torch.Tensor  # [rows]
    planes: list[Plane]  # In the order of the calls.
    adds_planes: bool = False  # A runner's first pass finds out which there are.
    calls: int = 0

    def next_plane(self, module: torch.nn.Module, keys: torch.Tensor, values: torch.Tensor) -> Plane:
        if self.adds_planes:
            self.planes.append(Plane(module, keys, values).resized(pages=1))
        if self.calls == len(self.planes) or self.planes[self.calls].module is not module:
            raise UnpageableError("its layers do not run in the same order for every token")
        self.calls += 1
        return self.planes[self.calls - 1]


# Not every model hands the arguments of its `forward` on to its attention, and none does to its mask.
current_pass: ContextVar[Pass] = ContextVar("current_pass")


class _Block(NamedTuple):
    """Some rows of a segment, and what they see."""

    rows: slice  # Of the pass.
    slots: torch.Tensor  # Of the positions from the first that any of them sees to the last of them.
    visible: torch.Tensor  # bool [1, 1, rows, slots]


@dataclass
class _Mask:
    """A mask as the rule that would fill it. It is no tensor, so a model that edits its mask cannot do so unnoticed."""

    rule: Callable[..., Any]
    use_vmap: bool
    window: int | None
    _blocks: dict[tuple[int, int], list[_Block]] = field(default_factory=dict)  # Layers that share a mask share these.

    def blocks(self, span: Span, heads: int) -> list[_Block]:
        if (key := (span.rows.start, heads)) not in self._blocks:
            self._blocks[key] = list(self._divide(span, heads))
        return self._blocks[key]

    def visible(self, rows: range, keys: int, device: torch.device) -> torch.Tensor:
        """bool [1, 1, rows, keys]: which of a text's first `keys` positions each of the positions `rows` sees."""
        rule: dict[str, Any] = {"mask_function": self.rule, "use_vmap": self.use_vmap, "allow_is_causal_skip": False}
        return cast(torch.Tensor, sdpa_mask(1, len(rows), keys, q_offset=rows.start, device=device, **rule))

    def check(self, device: torch.device) -> None:
        """Refuses a rule that is not causal, or that goes by more than positions."""
        try:
            looks_ahead = self.visible(range(1), 2, device)[0, 0, 0, 1]
        except IndexError as error:  # It looks a position up in a table of the model's text, which has one token.
            raise UnpageableError("its mask depends on the tokens, as a prefix's or an image's does") from error
        if looks_ahead:
            raise UnpageableError("its mask lets a token see later ones")

    def _divide(self, span: Span, heads: int) -> Iterator[_Block]:
        length, to_row = len(span.slots), span.rows.start - span.start
        height = max(_MOST_SCORES // (heads * length), 1)
        for start in range(span.start, length, height):
            end = min(start + height, length)
            visible = self.visible(range(start, end), end, span.slots.device)
            first = int(visible.any(2).flatten().byte().argmax())
            yield _Block(slice(start + to_row, end + to_row), span.slots[first:end], visible[..., first:])

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise UnpageableError("it computes with its attention mask, as for a bias or a choice of keys")

    def __getattr__(self, name: str) -> NoReturn:
        if hasattr(torch.Tensor, name) and not name.startswith("_"):
            self.__torch_function__()
        raise AttributeError(name)

    __getitem__ = __torch_function__


def _record_mask(
    mask_function: Callable[..., Any], use_vmap: bool = False, local_size: int | None = None, **_: Any
) -> _Mask:
    return _Mask(mask_function, use_vmap, local_size)


def _attend(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: object,
    **arguments: Any,
) -> tuple[torch.Tensor, None]:
    """Takes [rows, heads, 1, size] three times, and returns [rows, 1, heads, value size]."""
    this_pass = current_pass.get()
    mask, eager = _checked_mask(attention_mask, arguments), _eager_function(module)
    if this_pass.adds_planes:
        mask.check(query.device)
    if any((len(each), each.shape[2]) != (len(this_pass.positions), 1) for each in (query, key, value)):
        raise UnpageableError("its attention does not take one query, key and value for each token")
    # Eager attention keeps its scores in the type of its inputs. In 16 bits they are coarse, and Pythia's overflow.
    queries = _tuned_by_position(module, query.float(), this_pass.positions).transpose(0, 2)  # [1, heads, rows, size]
    keys, values, heads = key[:, :, 0], value[:, :, 0], query.shape[1]
    plane = this_pass.next_plane(module, keys, values)
    result = query.new_zeros(len(query), 1, heads, value.shape[3])
    for span in this_pass.spans:
        plane.write(span, keys, values)
        for rows, slots, visible in mask.blocks(span, heads):
            bias = torch.where(visible, 0.0, torch.finfo(torch.float32).min)
            result[rows, 0] = eager(module, queries[:, :, rows], *plane.read(slots), bias, **arguments)[0][0]
    return result, None


def _checked_mask(mask: object, arguments: dict[str, Any]) -> _Mask:
    """The mask of a call of attention, once it is known to say all that the call does about which keys count."""
    if unknown := sorted(name for name in arguments.keys() - _KNOWN_ARGUMENTS if arguments[name] is not None):
        raise UnpageableError(f"its attention takes the unknown argument {unknown[0]!r}")
    if not isinstance(mask, _Mask):
        raise UnpageableError("its attention does not get one of transformers' causal masks")
    if arguments.get("sliding_window") and not mask.window:
        raise UnpageableError("its attention has a sliding window that its mask lacks")
    return mask


def _eager_function(module: torch.nn.Module) -> Callable[..., Any]:
    """What `module` calls in stock transformers: each file of layers has its own."""
    if not (eager := getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)):
        raise UnpageableError(f"its {type(module).__name__} has no eager attention function")
    return eager


def _tuned_by_position(module: Any, query: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """Applies Llama 4's temperature. The layer itself goes by its cache's length, and with no cache multiplies by 1."""
    if not getattr(module, "attn_temperature_tuning", False) or module.use_rope:
        return query
    scales = torch.log1p(torch.floor((positions.float() + 1) / module.floor_scale)) * module.attn_scale + 1
    return query * scales[:, None, None, None]


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, _record_mask)
