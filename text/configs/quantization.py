"""What `quantization_config` in config.json says about each module's weights. Imports no torch.

Every method's settings are read into `Scheme`s, and whatever no reader takes is refused here, before the download.
What they say about activations and the KV cache is passed over, since the kernels keep their own.
"""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, TypeGuard

import regex

from foredraft.decoding.errors import StartupError
from foredraft.text.configs.module_patterns import ModulePattern

_Section = Mapping[str, Any]


class Layout(Enum):
    """Which tensors a module has, and how its codes lie in them. Each has a reader in models/weights/formats."""

    FP8 = auto()
    INT8 = auto()
    PACKED_INTEGERS = auto()
    MXFP4 = auto()
    MXFP4_EXPERTS = auto()
    NVFP4 = auto()
    MODELOPT_NVFP4 = auto()
    GPTQ = auto()
    GPTQ_V2 = auto()
    AWQ = auto()


@dataclass(frozen=True)
class Scheme:
    layout: Layout
    bits: int
    group_size: int | None = None  # The inputs that share a scale. None: a whole row, or the whole matrix.
    block_rows: int = 1  # The rows that share a group's scale.
    needs_zero_points: bool = False
    needs_order: bool = False  # Whether a tensor must say which group each input is in.


@dataclass
class Schemes:
    """A checkpoint's schemes. Whether a module is quantised at all is told by its tensors."""

    default: Scheme | None = None
    by_name: dict[str, Scheme] = field(default_factory=dict)
    by_pattern: list[tuple[ModulePattern, Scheme | None]] = field(default_factory=list)  # The first match counts.

    def of(self, module: str) -> Scheme | None:
        matches = (scheme for pattern, scheme in self.by_pattern if pattern.matches(module))
        return self.by_name.get(module) or next(matches, self.default)


class _UnsupportedError(Exception):
    """Its message says which setting, and what is supported."""


def read_schemes(name: str, settings: _Section) -> Schemes | None:
    """The schemes in the config of the model `name`, or None if it is not quantised."""
    text = settings.get("text_config")
    config = settings.get("quantization_config") or (isinstance(text, Mapping) and text.get("quantization_config"))
    if not config:
        return None
    try:
        config = _section("the value", config)
        method = config.get("quant_method") or ("modelopt" if "quant_algo" in config else None)
        return _METHODS[_one_of("quant_method", _lower(method), _METHODS)](config)
    except _UnsupportedError as error:
        raise StartupError(f"{name} has a quantization_config with {error}") from None
    except regex.error as error:
        raise StartupError(f"{name} has a quantization_config with a pattern that cannot be read: {error}") from None


def _fp8(config: _Section) -> Schemes:
    _one_of("fmt", config.get("fmt") or "e4m3", ["e4m3"])
    _one_of("scale_fmt", config.get("scale_fmt") or "float", ["float", "ue8m0"])
    _refuse_set(config, "weight_scale_semantics")  # GPTQModel's FP8 has the same names, but its scales divide.
    rows, inputs = _block("weight_block_size", config.get("weight_block_size"))
    return Schemes(Scheme(Layout.FP8, 8, inputs, rows))


def _modelopt(config: _Section) -> Schemes:
    def scheme(section: _Section) -> Scheme:
        algorithm = _one_of("quant_algo", section.get("quant_algo"), _MODELOPT_ALGORITHMS)
        if algorithm.startswith("FP8"):
            return Scheme(Layout.FP8, 8)
        return Scheme(Layout.MODELOPT_NVFP4, 4, _one_of("group_size", section.get("group_size") or 16, [16]))

    config = _section("quantization", config.get("quantization", config))
    if config.get("quant_algo") == "MIXED_PRECISION" and (layers := _sections(config, "quantized_layers")):
        return Schemes(by_name={module: scheme(section) for module, section in layers.items()})
    return Schemes(scheme(config))


def _compressed_tensors(config: _Section) -> Schemes:
    _refuse_set(config, "transform_config")
    sparsity = _section("sparsity_config", config.get("sparsity_config") or {})
    _one_of("the sparsity format", sparsity.get("format", "dense"), ["dense"])
    schemes, embeddings, patterns = Schemes(), [], {}
    for group in _sections(config, "config_groups").values():
        if not group.get("weights"):
            continue
        scheme = _compressed_scheme(_section("weights", group["weights"]), group.get("format") or config.get("format"))
        targets = group.get("targets") or []
        if not isinstance(targets, list) or not all(isinstance(target, str) for target in targets):
            raise _UnsupportedError(f"targets {targets!r}; supported is a list of names")
        for target in targets:
            if target == "Linear":
                schemes.default = scheme
            elif target.endswith("Embedding"):  # A class too.
                embeddings.append((ModulePattern(r"(.*\.)?(embed_tokens|wte|wpe)$"), scheme))
            elif target.startswith("re:"):
                patterns[target.removeprefix("re:")] = scheme
            else:
                schemes.by_name[target] = scheme
    # The library takes names first, then patterns in the order of their text, then classes.
    schemes.by_pattern += [(ModulePattern(pattern), patterns[pattern]) for pattern in sorted(patterns)] + embeddings
    return schemes


def _compressed_scheme(weights: _Section, stored_as: str | None) -> Scheme:
    layouts = _COMPRESSED_FORMATS[_one_of("the format", stored_as, _COMPRESSED_FORMATS)]
    kind = f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}"
    layout = layouts[_one_of(f"{stored_as} weights of the type", kind, layouts)]
    strategies = ["tensor", "channel", "group", "tensor_group", "block"]
    if _one_of("the strategy", weights.get("strategy") or "group", strategies) == "block":
        _one_of("blocks of the type", kind, ["float8"])
        rows, inputs = _block("block_structure", weights.get("block_structure"))
    else:
        rows, inputs = 1, _group_size("group_size", weights.get("group_size"))
    if kind == "float4":
        _one_of(f"{stored_as} and group_size", inputs, [32 if layout is Layout.MXFP4 else 16])
    is_symmetric = weights.get("symmetric", True)
    if not is_symmetric:
        _one_of("asymmetric weights of the type", kind, ["int4", "int8"])
    is_ordered = weights.get("actorder") in (True, "group", "dynamic") and inputs is not None
    return Scheme(layout, int(kind[-1]), inputs, rows, needs_zero_points=not is_symmetric, needs_order=is_ordered)


def _gptq(config: _Section) -> Scheme:
    _refuse_set(config, "is_marlin_format")
    stored_as = _lower(config.get("checkpoint_format") or config.get("format") or "gptq")
    layout = Layout.GPTQ if _one_of("the format", stored_as, ["gptq", "gptq_v2"]) == "gptq" else Layout.GPTQ_V2
    bits = _one_of("bits", config.get("bits"), [4, 8])
    inputs = _group_size("group_size", config.get("group_size", 128))
    is_ordered = bool(config.get("desc_act")) and inputs is not None
    return Scheme(layout, bits, inputs, needs_zero_points=True, needs_order=is_ordered)


def _awq(config: _Section) -> Scheme:
    stored_as = config.get("version") or config.get("checkpoint_format") or config.get("format") or "gemm"
    _one_of("the version", "llm-awq" if config.get("backend") == "llm-awq" else _lower(stored_as), ["gemm"])
    bits = _one_of("bits", config.get("bits", config.get("w_bit", 4)), [4])
    inputs = _group_size("group_size", config.get("group_size", config.get("q_group_size", 128)))
    return Scheme(Layout.AWQ, bits, inputs, needs_zero_points=config.get("zero_point", True))


def _with_overrides(read: Callable[[_Section], Scheme], config: _Section) -> Schemes:
    """GPTQModel's `dynamic` maps "+:pattern" to settings of those modules, and "-:pattern" leaves them unquantised."""

    def scheme(section: _Section) -> Scheme:
        _refuse_set(section, "rotation", "adapter")
        _one_of("pack_dtype", section.get("pack_dtype") or "int32", ["int32"])
        return read(section)

    schemes = Schemes(scheme(config))
    for pattern, overrides in _section("dynamic", config.get("dynamic") or {}).items():
        chosen = None if pattern.startswith("-:") else scheme({**config, **_section(pattern, overrides)})
        schemes.by_pattern.append((ModulePattern(re.sub(r"^[+-]:", "", pattern)), chosen))
    return schemes


def _section(setting: str, value: object) -> _Section:
    if not isinstance(value, Mapping):
        raise _UnsupportedError(f"{setting} {value!r}; supported is an object of settings")
    return value


def _sections(config: _Section, setting: str) -> dict[str, _Section]:
    """A setting that has a section for each name."""
    return {name: _section(name, each) for name, each in _section(setting, config.get(setting) or {}).items()}


def _block(setting: str, shape: object) -> tuple[int, int | None]:
    """The rows and the inputs that share a scale."""
    if shape is None:
        return 1, None
    if not isinstance(shape, list | tuple) or len(shape) != 2 or not all(map(_is_size, shape)):
        raise _UnsupportedError(f"{setting} {shape!r}; supported are two positive numbers")
    return shape[0], _group_size(f"a {setting} of width", shape[1])


def _group_size(setting: str, size: object) -> int | None:
    if size is None or size == -1:
        return None
    if not _is_size(size) or (size != 16 and size % 32):
        raise _UnsupportedError(f"{setting} {size!r}; supported are 16, the multiples of 32, and whole rows")
    return size


def _is_size(value: object) -> TypeGuard[int]:
    return isinstance(value, int) and 0 < value < 2**31


def _one_of(setting: str, value: Any, supported: Collection[Any]) -> Any:
    for choice in supported:
        if value == choice:
            return choice
    verb = "is" if len(supported) == 1 else "are"
    raise _UnsupportedError(f"{setting} {value!r}; supported {verb} {', '.join(map(str, supported))}")


def _refuse_set(config: _Section, *settings: str) -> None:
    for setting in settings:
        if config.get(setting):
            raise _UnsupportedError(f"{setting} set, which is not supported")


def _lower(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


_METHODS: dict[str, Callable[[_Section], Schemes]] = {
    "awq": lambda config: _with_overrides(_awq, config),
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": _fp8,
    "fp8": _fp8,
    "gptq": lambda config: _with_overrides(_gptq, config),
    "modelopt": _modelopt,
    "mxfp4": lambda _config: Schemes(Scheme(Layout.MXFP4_EXPERTS, 4, 32)),
}
_MODELOPT_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", "W4A16_NVFP4")
# By compressed-tensors' format, the layout of each type of weights.
_COMPRESSED_FORMATS = {
    "float-quantized": {"float8": Layout.FP8},
    "int-quantized": {"int8": Layout.INT8},
    "naive-quantized": {"float8": Layout.FP8, "int8": Layout.INT8},
    "pack-quantized": {"int4": Layout.PACKED_INTEGERS, "int8": Layout.PACKED_INTEGERS},
    "mxfp4-pack-quantized": {"float4": Layout.MXFP4},
    "nvfp4-pack-quantized": {"float4": Layout.NVFP4},
}
