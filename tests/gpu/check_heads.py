"""The heads on the Triton kernels, against their references in transformers and torch."""

import fake_graphs
import numpy as np
import pytest
from rig import DEVICE, ON_CARD

from foredraft.decoding.batch import Segment
from foredraft.models.backends.choice import gpu_backend
from foredraft.models.backends.gpu import layout, runner
from support import heads, tiny

TEXT = heads.TEXT[:10]


@pytest.mark.parametrize("kind", ["MTP", "EAGLE-3"])
def test_draft_logits_agree_at_every_depth(kind, tmp_path):
    if kind == "MTP":  # Its experts come after the rows have been narrowed to the wanted ones.
        target = tiny.model("glm4_moe", num_hidden_layers=1)
        head = heads.Mtp(target)
    else:
        target = tiny.model()
        head = heads.Eagle3(target, taps=(1, 2), fc_norm=True)
    expected, names = heads.chain(head, target, TEXT, 2), head.save(target, tmp_path)
    assert heads.largest_error(expected, *names, TEXT, backend=gpu_backend(str(DEVICE))) < 0.02


def test_each_piece_of_a_long_pass_gets_its_own_features_under_graphs(tmp_path, monkeypatch):
    target = tiny.model()
    names = heads.Eagle3(target, taps=(2,), norm_before_residual=True).save(target, tmp_path)
    on_card, on_host = (heads.load(*names, backend) for backend in (gpu_backend(str(DEVICE)), heads.EXACT))
    monkeypatch.setattr(runner, "pieces", lambda segments: layout.pieces(segments, most=4))
    if not ON_CARD:
        fake_graphs.install(on_card.runner, monkeypatch, (4,))
    features, found = np.random.default_rng(0).normal(size=(7, 64)).astype(np.float32), []
    for model in (on_card, on_host):
        model.runner.reserve(2)
        found.append(model.run([Segment(TEXT[:5], 0, [1], 1), Segment(TEXT[5:7], 0, [0], 1)], features))
    assert on_card.runner.warning is None
    np.testing.assert_allclose(found[0].features, found[1].features, atol=2e-3)
    np.testing.assert_allclose(found[0].logits, found[1].logits, atol=2e-3)
