"""Damaged GGUF files, quantised checkpoints and adapters, loaded as a server loads them."""

import json
import shutil
from contextlib import contextmanager
from functools import cache, partial
from itertools import count
from pathlib import Path

import gguf
import numpy as np
import torch
from safetensors.torch import load_file, save_file

from foredraft.decoding.errors import StartupError
from foredraft.models.backends.choice import torch_backend
from foredraft.models.families.registry import FAMILIES, build_program, read_config
from foredraft.models.loading import choose_unchecked, loading
from foredraft.models.weights.checkpoint import Checkpoint
from foredraft.text import hub
from foredraft.text.gguf.sources import fetch_gguf
from foredraft.text.tokenizer import Tokenizer
from support import gguf_files, quantized_checkpoints, tiny
from support.fuzz.bounds import bounded, refused
from support.fuzz.mutations import NUMBERS, WORDS, damaged, damaged_json
from support.gguf_cases import CASES, DENSE_CASES

_GGUF_CASES = CASES | DENSE_CASES
SENTENCEPIECE = {
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.pre": "default",
    "tokenizer.ggml.merges": None,
    "tokenizer.ggml.scores": [-float(rank) for rank in range(tiny.VOCAB_SIZE)],
    "tokenizer.ggml.metaspace.prepend_scheme": "first",
    "general.sampling.temp": 0.5,
}
_TYPES = [torch.float32, torch.float16, torch.float64, torch.int32, torch.int64, torch.int8, torch.uint8, torch.bool]
_LORA = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "rank_pattern": {"q_proj": 4}, "alpha_pattern": {"q_proj": 2}}


def _load(name, has_new_tokenizer=False):
    """Reads every weight, and runs one pass. torch's kernels take any layout with nothing to compile."""
    try:
        with bounded():
            hub.fetch_pair(name, None)
            if has_new_tokenizer:
                Tokenizer.load(name).encode(tiny.CORPUS)
            with loading(name, 1):
                checkpoint = Checkpoint(name)
                config, tensors = read_config(checkpoint), checkpoint.tensors()
                if checkpoint.adapter:
                    tensors.adapt(checkpoint.adapter, config.tie_word_embeddings)
                choose_unchecked(name, build_program(config, tensors), [torch_backend("cpu")])
    except StartupError as error:
        return refused(error)
    return "loaded"


def _odd_setting(rng, usual):
    """A value that a GGUF file can hold, or None to leave the key out."""
    if isinstance(usual, list) and rng.random() < 0.7:
        at, item = rng.randrange(len(usual)), _odd_setting(rng, usual[0])
        fits = type(item) is type(usual[0])
        return [*usual[:at], *[item] * fits, *usual[at + 1 :]] or None
    alike = [value for value in (*NUMBERS, *WORDS, True, False) if type(value) is type(usual)]
    if alike and rng.random() < 0.7:
        return rng.choice(alike)
    item = rng.choice([*NUMBERS, *WORDS[:-1], True])
    return rng.choice([None, item, [item] * (len(usual) if isinstance(usual, list) else 2)])


def _odd_tensor(rng, usual):
    """One of another shape or type, or with other values."""

    def filled(length, byte):
        data = usual.flatten().view(torch.uint8).clone()
        data[:length] = byte
        return data.view(usual.dtype).view(usual.shape)

    changes = [
        lambda: filled(None, rng.choice([0, 127, 255])),
        lambda: filled(4, rng.choice([1, 127, 255])),
        lambda: usual.float().to(rng.choice(_TYPES)),
        lambda: usual.flatten().view(rng.choice([(-1,), (1, -1), (-1, 1), (1, *usual.shape)])),
        lambda: torch.atleast_1d(usual)[: rng.choice([0, 1, -1])],
        lambda: torch.atleast_1d(usual)[..., : rng.choice([0, 1, -1])],
        lambda: torch.cat([torch.atleast_1d(usual)] * 2, rng.choice([0, -1])),
        lambda: usual.flatten()[0],
    ]
    return rng.choice(changes)().contiguous().clone()


def _with_odd_tensor(rng, file, among=""):
    """Rewrites a safetensors file with one tensor changed, removed or renamed. Its name has `among` in it."""
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    name = rng.choice([name for name in sorted(tensors) if among in name])
    usual, how = tensors.pop(name), rng.random()
    if how < 0.8:
        tensors[name] = _odd_tensor(rng, usual)
    elif how < 0.9:
        tensors[f"{name.rpartition('.')[0]}.{rng.choice([*WORDS, 'weight', 'qweight', 'weight_scale'])}"] = usual
    save_file(tensors, file)


class _Originals:
    """Sound files to damage, each written when it is first wanted."""

    def __init__(self, folder):
        self._folders = (Path(folder, str(number)) for number in count())
        self.gguf, self.quantized, self.plain = cache(self._gguf), cache(self._quantized), cache(self._plain)

    def _gguf(self, name):
        case = _GGUF_CASES[name]
        made = tiny.model(case.family, **case.settings)
        file = gguf_files.write(next(self._folders) / "m.gguf", made, case.architecture, case.keys, case.tensors)
        return made, fetch_gguf(file)

    def _quantized(self, name):
        folder = next(self._folders)
        quantized_checkpoints.save(name, folder, tiny.model(intermediate_size=192, num_hidden_layers=1))
        return folder

    def _plain(self, family="llama"):
        return tiny.save(tiny.model(family), next(self._folders))


def _gguf_case(rng, originals, folder):
    name, file = rng.choice(sorted(_GGUF_CASES)), folder / "m.gguf"
    case, (made, sound) = _GGUF_CASES[name], originals.gguf(name)
    keys, tensors, how = dict(case.keys), dict(case.tensors), rng.random()
    if how < 0.25:
        data, near = Path(sound.name).read_bytes(), rng.choice([*sound.metadata, *sound.tensors, "GGUF"]).encode()
        at = data.index(near) + len(near) + rng.choice([-9, -2, 0, 4, 4, 8, 12, 20, 24])  # Its length, type or value.
        file.write_bytes(damaged(rng, data, at))
        return _load(str(file), has_new_tokenizer=b"tokenizer" in near)
    if how < 0.45:
        tensor = rng.choice(sorted(sound.tensors))
        shape = sound.tensors[tensor].shape
        shape = rng.choice(
            [shape, shape[::-1], (1, *shape), shape[1:] or (1,), (shape[0] + 1, *shape[1:]), (*shape[:-1], 32)]
        )
        values = np.full(shape, rng.choice([0, -1, 1e30, np.nan]), np.float32)
        if shape[-1] % 32 == 0 and rng.random() < 0.5:
            values = gguf.quants.quantize(np.ones_like(values), gguf_files.Type.Q8_0), gguf_files.Type.Q8_0
        tensors[tensor] = rng.choice([values, values, None])
    else:
        keys |= SENTENCEPIECE if rng.random() < 0.3 else {}
        usual = sound.metadata | {key: value for key, value in keys.items() if key[0] != "." and value}
        key = rng.choice([key for key in usual if key != "general.architecture"])
        keys[key.removeprefix(case.architecture)] = _odd_setting(rng, usual[key])
    gguf_files.write(file, made, case.architecture, keys, tensors)
    return _load(str(file), has_new_tokenizer=any(key[0] != "." for key in keys))


def _quantized_case(rng, originals, folder):
    shutil.copytree(originals.quantized(rng.choice(sorted(quantized_checkpoints.WRITERS))), folder, dirs_exist_ok=True)
    weights, config, how = folder / "model.safetensors", folder / "config.json", rng.random()
    if how < 0.45:
        settings = json.loads(config.read_text())
        own = settings.pop("quantization_config")
        own |= {"dynamic": {"+:.*down_proj": {"bits": own["bits"]}}} if "bits" in own else {}
        for group in own.get("config_groups", {}).values():
            group["targets"].append("re:.*down_proj")
        opening = json.dumps(settings)[:-1] + ', "quantization_config": '
        config.write_bytes(opening.encode() + damaged_json(rng, own) + b"}")
    elif how < 0.9:
        _with_odd_tensor(rng, weights, among=rng.choice(["_proj", "_proj", "_proj", ""]))
    elif how < 0.95:
        weights.write_bytes(damaged(rng, weights.read_bytes(), rng.randrange(2000)))
    else:
        index = {"weight_map": dict.fromkeys(["lm_head.weight", "model.norm.weight"], "model-1.safetensors")}
        weights.rename(folder / "model-1.safetensors")
        (folder / "model.safetensors.index.json").write_bytes(damaged_json(rng, index))
    return _load(str(folder))


def _config_case(rng, originals, folder):
    shutil.copytree(originals.plain(rng.choice(sorted(FAMILIES))), folder, dirs_exist_ok=True)
    config = folder / "config.json"
    config.write_bytes(damaged_json(rng, json.loads(config.read_text())))
    return _load(str(folder))


def _adapter_case(rng, originals, folder):
    module, weights = "base_model.model.model.layers.0.self_attn.q_proj", folder / "adapter_model.safetensors"
    factors = {f"{module}.lora_A.weight": torch.ones(4, 64), f"{module}.lora_B.weight": torch.ones(64, 4)}
    save_file(factors | {"base_model.model.model.norm.weight": torch.ones(64)}, weights)
    in_config = rng.random() < 0.5
    (folder / "adapter_config.json").write_bytes(damaged_json(rng, _LORA) if in_config else json.dumps(_LORA).encode())
    if not in_config:
        _with_odd_tensor(rng, weights)
    return _load(f"{originals.plain()}+lora={folder}")


def _case(originals, folder, rng):
    shutil.rmtree(folder, ignore_errors=True)  # A file that is still mapped must not be written over.
    folder.mkdir()
    (case,) = rng.choices([_gguf_case, _quantized_case, _config_case, _adapter_case], [5, 4, 2, 1])
    return case(rng, originals, folder)


@contextmanager
def cases(folder):
    yield partial(_case, _Originals(folder), Path(folder, "damaged"))
