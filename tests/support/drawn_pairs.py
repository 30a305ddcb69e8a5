"""A tiny target of any family and weight format, with a drafter of any kind, loaded from files as a server does.

With random weights no draft would be accepted, and training a drafter for each target would take too long. So all
targets share one embedding and one head, which lead round a ring of tokens, and their layers only bend that course.
One drafter of each kind then learns to guess for them all.
"""

import copy
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import gguf
import torch

from foredraft.models.backends.choice import drafter_backends
from foredraft.models.drafters.block.loading import load_block_model
from foredraft.models.drafters.d3d.drafter import load_d3d
from foredraft.models.drafters.features import FeatureStore
from foredraft.models.drafters.kinds import taps_of
from foredraft.models.families.registry import FAMILIES, MTP_FAMILIES
from foredraft.models.loading import load_drafter, load_target
from foredraft.text.tokenizer import Tokenizer
from foredraft.text.translation import Translation
from support import blocks, d3d, dspark, gguf_files, heads, quantized_checkpoints, simulated_heads, tiny
from support.ahead import Hosted
from support.gguf_cases import CASES, DENSE_CASES
from support.gguf_converter import converted, is_matrix
from support.simulator import HINTS_ONLY
from support.translated import translated

FLOATS = ("float32", "bfloat16", "float16")
ROUNDED_AT_LOAD = ("int8", "int4")
GGUF_TYPES = ("F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "MXFP4")  # What `gguf` can quantise to.
FORMATS = (FLOATS, ROUNDED_AT_LOAD, tuple(quantized_checkpoints.WRITERS), GGUF_TYPES)  # By where they come from.
DRAFTERS = ("model", "other tokenizer", "no family", "ngram", "DFlash", "DFlash2", "DSpark", "D3D", "EAGLE-3", "MTP")
OTHER_CORPUS = "a drafter with another tokenizer joins 0123, 4567 and 89:; into tokens that the target lacks"
_GGUF_CASES = [*CASES.values(), *DENSE_CASES.values()]
_EMBEDDING_SCALE = 10  # So that the embedding outweighs what the layers add.
_STEPS = 25  # Of training. A drafter is then right often, and wrong often too.
_BACKENDS = drafter_backends("cpu", 1)


@dataclass(frozen=True)
class Pair:
    family: str
    format: str
    drafter: str
    variant: int  # Seeds the choices that are left, such as the family of a drafter that is a small model.

    @classmethod
    def drawn(cls, rng, drafter):
        """An MTP head is in the target's own files, and no writer here quantises or converts one."""
        has_head = drafter == "MTP"
        format_ = rng.choice(rng.choice(FORMATS[:2]) if has_head else rng.choices(FORMATS, [2, 2, 6, 4])[0])
        families = set(MTP_FAMILIES if has_head else FAMILIES)
        if format_ in GGUF_TYPES:
            families = {case.family for case in _GGUF_CASES}
        elif format_ in quantized_checkpoints.WRITERS:
            families.remove("gpt2")  # It has no `Linear` for a writer to take.
        return cls(rng.choice(sorted(families)), format_, drafter, rng.randrange(1000))

    def load(self, folder):
        """The target's name, its runner, and the drafter as the simulator takes it."""
        model, name = self._save_target(Path(folder, "target"))
        drafter = self._save_drafter(model, Path(folder, "drafter"))
        taps = taps_of(drafter, name)
        quantization = self.format if self.format in ROUNDED_AT_LOAD else "none"
        target = load_target(name, context_length=256, taps=taps, allow_fallback=False, quantization=quantization)
        assert target.invariant
        runner = FeatureStore(target.runner, target.feature_width, taps.have_any_range) if taps else target.runner
        return name, runner, self._load_drafter(drafter, name)

    def _save_target(self, folder):
        if self.format in GGUF_TYPES:
            cases = [case for case in _GGUF_CASES if case.family == self.family]
            case = cases[self.variant % len(cases)]
            model = ring_model(self.family, **case.settings)
            return model, _save_gguf(model, case, gguf_files.Type[self.format], folder / "model.gguf")
        model = ring_model(self.family)
        if writer := quantized_checkpoints.WRITERS.get(self.format):
            fitting = {path for path, module in model.named_modules() if _can_quantize(path, module)}
            quantized_checkpoints.save_mixed(writer.config, lambda path: path in fitting and writer, folder, model)
            return model, str(folder)
        dtype = getattr(torch, self.format) if self.format in FLOATS else torch.float32
        if self.drafter == "MTP":
            return model, copy.deepcopy(_mtp(self.family)).to(dtype).save(model.to(dtype), folder)[1]
        return model, tiny.save(model.to(dtype), folder)

    def _save_drafter(self, target, folder):
        """Returns its name, which is None for hints alone."""
        layers = target.config.num_hidden_layers
        family = sorted(FAMILIES)[self.variant % len(FAMILIES)]
        match self.drafter:
            case "model":
                return tiny.save(ring_model(family, seed=1), folder)
            case "other tokenizer":
                return tiny.save(ring_model(family, seed=1), folder, OTHER_CORPUS)
            case "no family":
                return tiny.save(ring_model("olmo2"), folder)
            case "DFlash" | "DFlash2":
                drafter = _dflash(second=self.drafter == "DFlash2")
                drafter.config.num_target_layers = layers
                drafter.config.dflash_config["target_layer_ids"] = [0, layers - 1]
                return blocks.save(drafter, folder)
            case "DSpark":
                return _dspark().save(folder, num_target_layers=layers, target_layer_ids=[0, layers - 1])
            case "D3D":
                return d3d.save(_d3d(), folder)
            case "EAGLE-3":
                return _eagle3().save(_teacher(), folder)[0]
            case "MTP":
                return "mtp"
        return None

    def _load_drafter(self, name, target):
        match self.drafter:
            case "model" | "no family":
                return load_drafter(name)
            case "other tokenizer":
                return translated(load_drafter(name), Translation(Tokenizer.load(target), Tokenizer.load(name)))
            case "DFlash" | "DFlash2" | "DSpark":
                return load_block_model(name, target, _BACKENDS)
            case "D3D":
                return Hosted(*load_d3d(name, _BACKENDS))
            case "EAGLE-3" | "MTP":
                return simulated_heads.hosted(heads.load(name, target, _BACKENDS[0]))
        return HINTS_ONLY


def ring_model(family, seed=0, **settings):
    """A tiny model of that family, with the tables that all share."""
    made = tiny.model(family, seed, **settings | {"tie_word_embeddings": False}).requires_grad_(False)
    made.get_input_embeddings().weight.copy_(_teacher().get_input_embeddings().weight)
    made.lm_head.weight.copy_(_teacher().lm_head.weight)
    return made


def _can_quantize(path, module):
    """A router is left alone, as quantisers do, and so is a matrix whose sizes the widest groups do not divide."""
    is_projection = isinstance(module, torch.nn.Linear) and ".layers." in path and not path.endswith(("gate", "router"))
    return is_projection and module.in_features % 64 == 0 and module.out_features % 16 == 0


def _save_gguf(model, case, kind, path):
    block, _ = gguf.GGML_QUANT_SIZES[kind]
    stored = {
        name: (gguf.quants.quantize(values, kind), kind)
        for name, values in converted(model, case.architecture).items()
        if is_matrix(name, values) and values.shape[-1] % block == 0
    }
    return gguf_files.write(path, model, case.architecture, case.keys, stored | case.tensors)


@cache
def _teacher():
    """The target that the drafters are trained for."""
    made = d3d.ring_target("qwen3", num_hidden_layers=3).requires_grad_(False)
    made.get_input_embeddings().weight *= _EMBEDDING_SCALE
    return made


@cache
def _dflash(second):
    return blocks.train(blocks.reference(second), _teacher(), _STEPS)


@cache
def _dspark():
    return dspark.Dspark("gated").fit(_teacher(), d3d.continuations(_teacher(), length=28), _STEPS)


@cache
def _d3d():
    return d3d.train(_teacher(), _STEPS)


@cache
def _eagle3():
    return heads.train(heads.Eagle3(_teacher(), taps=(1, 2), vocabulary=300, own_embedding=False), _teacher(), _STEPS)


@cache
def _mtp(family):
    target = ring_model(family)
    return heads.train(heads.Mtp(target), target, _STEPS)
