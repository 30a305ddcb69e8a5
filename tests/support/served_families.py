"""A tiny model of a family through a real server.

In tests/, `python -m support.served_families [MODEL_TYPE ...]` runs some or all of them.
"""

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from foredraft.models.families.registry import FAMILIES
from support import tiny
from support.server import Server
from support.streams import Stream, inch

PROMPTS = [[(seed + seed * i + 7 * i * i) % 300 + 2 for i in range(37 + 5 * seed)] for seed in range(4)]
TOKENS = 40
NEAR_TIE = 2e-4  # How far the kernels' logits may be from transformers'.


def check_family(family, folder, drafter_is_perfect, flags=(), then=lambda server: None, **server_options):
    """Returns the tokens of each prompt, and the share of them that the drafter gave. `then` may use the server too."""
    model = tiny.model(family)
    target = tiny.save(model, folder / "target")
    drafter = target if drafter_is_perfect else tiny.save(tiny.model(family, seed=5), folder / "drafter")
    with Server("--target", target, "--drafter", drafter, *flags, **server_options) as server:

        def ask(prompt, mode, temperature=0, **options):
            settings = {"seed": 1, "max_tokens": TOKENS, "ignore_eos": True, "temperature": temperature}
            return server.client.generate(prompt, mode=mode, **settings, **options)

        alone = [ask(prompt, "off") for prompt in PROMPTS]
        for prompt, reply in zip(PROMPTS, alone, strict=True):
            logits = tiny.logits(model, prompt + list(reply.token_ids))[len(prompt) - 1 : -1]
            assert (logits.max(1) - logits[range(TOKENS), reply.token_ids]).max() < NEAR_TIE, "not transformers' tokens"
            assert (reply.guarantee, reply.usage.cached_tokens) == ("SAME_TOKENS", 0)

        warm = [ask(prompt, mode) for prompt, mode in zip(PROMPTS, ["serial", "pipelined"] * 2, strict=True)]
        assert all(reply.usage.cached_tokens for reply in warm)
        with ThreadPoolExecutor(len(PROMPTS)) as pool:
            cold = list(pool.map(lambda prompt: ask(prompt, "pipelined", cache_salt="cold"), PROMPTS))
        tokens = [list(reply.token_ids) for reply in alone]
        assert [list(reply.token_ids) for reply in warm + cold] == 2 * tokens
        receipt = ask(PROMPTS[0], "pipelined", temperature=1, receipt=True).receipt
        assert server.client.audit(receipt, tolerance=0).verdict == "consistent"

        with server.paused("TargetActor") as actor:
            stream = Stream(server.client, seed=0)
            inch(actor, lambda: len(stream.token_ids) > 20, "the stream is under way")
            assert stream.midway
            actor.kill()
        server.wait_for_load(target_restarts=1, open_requests=0)
        stream.check_against(server.client)
        then(server)
    return tokens, sum(reply.speculation.accepted_tokens for reply in warm) / (TOKENS * len(warm))


if __name__ == "__main__":
    for family in sys.argv[1:] or FAMILIES:
        with tempfile.TemporaryDirectory() as folder:
            (tokens, perfect), (same, wrong) = (check_family(family, Path(folder), kind) for kind in (True, False))
        assert tokens == same
        print(f"{family}: equal tokens; a perfect drafter gave {perfect:.0%}, and a wrong one {wrong:.0%}", flush=True)
