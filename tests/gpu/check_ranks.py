"""A target divided between two processes, whose exchanges go through NCCL inside the recorded graphs."""

import multiprocessing
import os

import numpy as np
import pytest
import torch
from rig import NARROW, ON_CARD

from foredraft.models import selfcheck
from foredraft.models.loading import load_target
from foredraft.models.ranks.ranks import Ranks
from foredraft.models.ranks.rendezvous import find_store, open_store
from foredraft.models.reference import Reference
from support import tiny

RANKS = 2
PATIENCE_SECONDS = 100


class Unrecordable(Ranks):
    def gather(self, part):
        parts = super().gather(part)
        torch.cuda.current_stream().synchronize()  # It spoils a capture that NCCL has already joined.
        return parts


def load_rank(folder, venue, rank, kind):
    cards = torch.cuda.device_count()
    if cards < RANKS:
        # NCCL refuses two ranks of one host on one card. Taken for two hosts, they talk over loopback sockets.
        os.environ["NCCL_HOSTID"] = f"rank-{rank}"
    torch.cuda.set_device(rank % cards)
    target = load_target(folder, "cuda", group=kind(find_store(venue), rank, ["127.0.0.1"] * RANKS, "cuda"))
    return target.warning, target.fingerprint, selfcheck.probe_logits(target.runner)


@pytest.mark.skipif(not ON_CARD, reason="NCCL needs a card")
@pytest.mark.gib(4)
@pytest.mark.parametrize("second", [Ranks, Unrecordable])
def test_two_ranks_pass_the_checks_at_load_and_give_the_whole_models_logits(second, tmp_path):
    model = tiny.model().to(NARROW)
    folder = tiny.save(model, tmp_path / "model")
    _store, venue = open_store("127.0.0.1", tmp_path)
    with multiprocessing.get_context("spawn").Pool(RANKS) as pool:
        loading = pool.starmap_async(load_rank, [(folder, venue, 0, Ranks), (folder, venue, 1, second)])
        warnings, fingerprints, logits = zip(*loading.get(PATIENCE_SECONDS), strict=True)
    assert warnings[0] == warnings[1] and fingerprints[0] == fingerprints[1]
    assert warnings[0] is None if second is Ranks else warnings[0].startswith("CUDA graphs are off")
    np.testing.assert_array_equal(*logits)
    probe = selfcheck.probe_tokens(tiny.VOCAB_SIZE, len(logits[0]))
    assert Reference.of(model, probe, NARROW, "cpu", rounds=True).agrees_with(logits[0])
