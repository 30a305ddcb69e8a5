"""A block drafter on the Triton kernels, against the same program in torch. tests/block holds that to its makers'."""

import json

import numpy as np
import torch
from rig import DEVICE
from safetensors.torch import save_file

from foredraft.decoding.batch import Segment
from foredraft.models.backends.choice import gpu_backend, torch_backend
from foredraft.models.drafters.block.loading import load_block_model
from foredraft.models.drafters.d3d.drafter import load_d3d
from foredraft.models.runner import forward
from support import tiny


def write_drafter(folder):
    """The layers of a Qwen3 are those of a DFlash or a DSpark, so that this needs no package of its makers."""
    layers = {"use_sliding_window": True, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
    body = tiny.model("qwen3", seed=1, **layers).model
    weights = {key: tensor for key, tensor in body.state_dict().items() if not key.startswith("embed")}
    folder.mkdir()
    own = {"dflash_config": {"block_size": 5, "mask_token_id": 9, "target_layer_ids": [0]}}
    own |= {"architectures": ["Qwen3DSparkModel"], "markov_rank": 16, "markov_head_type": "rnn"}
    shapes = {"markov_w1.weight": (320, 16), "markov_w2.weight": (320, 16)}
    shapes |= {"joint_proj.weight": (48, 96), "joint_proj.bias": (48,)}
    generator = torch.Generator().manual_seed(0)
    weights |= {f"markov_head.{key}": 0.2 * torch.randn(size, generator=generator) for key, size in shapes.items()}
    save_file(weights | {"hidden_norm.weight": body.norm.weight.flip(0)}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(body.config.to_dict() | own))
    return str(folder)


def test_blocks_agree_with_torch(tmp_path):
    tiny.model("qwen3").save_pretrained(tmp_path)
    drafter = write_drafter(tmp_path / "drafter")
    features = torch.randn(17, 64, generator=torch.Generator().manual_seed(0)).half().numpy()
    found = []
    for backend in (gpu_backend(str(DEVICE)), torch_backend("cpu")):
        model = load_block_model(drafter, str(tmp_path), [backend])
        model.reserve(3)
        model.remember([Segment([0] * 14, 0, [2, 0], 0), Segment([0] * 3, 0, [1], 0)], features)
        found.append(model.draft([Segment([4, 9, 9, 9, 9], 14, [2, 0], 4), Segment([7, 9, 9], 3, [1], 2)]))
    np.testing.assert_allclose(found[0].logits, found[1].logits, atol=2e-3)
    np.testing.assert_allclose(found[0].queries, found[1].queries, atol=2e-3)
    assert found[0].tokens[:, 0].tolist() == found[1].tokens[:, 0].tolist()


def test_d3d_agrees_with_torch_with_its_text_and_its_blocks_in_one_pass(tmp_path):
    tiny.model("qwen3").save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"d3d_draft": True, "mask_token_id": 9}))
    text = Segment(range(20, 38), 0, [2, 0], 0, causal=True)
    blocks = [Segment([4, 9, 9, 9], 18, [2, 0], 3), Segment([7, 9, 9, 9], 14, [1, 3], 3, fork=2)]
    found = []
    for backend in (gpu_backend(str(DEVICE)), torch_backend("cpu")):
        runner, _ = load_d3d(str(tmp_path), [backend])
        runner.reserve(4)
        found.append(np.split(forward(runner, [text, *blocks]), 2, axis=1))
    np.testing.assert_allclose(found[0][0], found[1][0], atol=2e-3)
    assert found[0][1][:, 0].tolist() == found[1][1][:, 0].tolist()
