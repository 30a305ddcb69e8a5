"""A trained tiny D3D and DSpark through a real server, for a quantised hybrid target.

In tests/, `python -m support.served_blocks`.
"""

import tempfile
from pathlib import Path

from support import d3d, dspark, tiny
from support.server import Server

PROMPT = list(range(100, 140))
LONG = {"max_tokens": 300, "ignore_eos": True, "seed": 5}


def check_served(target, drafter):
    """Returns the share of the tokens that the restarted drafter gave, greedy and at temperature 1."""
    with Server("--target", target, "--drafter", drafter, "--quantization", "int8") as server:

        def ask(mode, temperature, **options):
            return server.client.generate(PROMPT, **LONG, mode=mode, temperature=temperature, **options)

        alone = [ask("off", temperature).token_ids for temperature in (0, 1)]
        for mode in ("serial", "pipelined", "auto"):
            replies = [ask(mode, temperature) for temperature in (0, 1)]
            assert [reply.token_ids for reply in replies] == alone
            assert all(reply.guarantee == "SAME_TOKENS" and reply.usage.cached_tokens for reply in replies)
        speculation = ask("pipelined", 1, rule="rejection").speculation
        assert speculation.accepted_tokens and not speculation.unproposed_tokens

        streams = [server.client.stream(PROMPT, **LONG, mode="serial", temperature=each) for each in (0, 1)]
        begun = [next(stream) for stream in streams]
        with server.paused("TargetActor"):
            server.actor("DrafterActor").kill()
        for first, stream, ids in zip(begun, streams, alone, strict=True):
            assert [token for reply in [first, *stream] for token in reply.token_ids] == list(ids)
        server.wait_for_load(drafter_restarts=1, drafter_ready=True)
        replies = [ask("serial", temperature) for temperature in (0, 1)]
        assert [reply.token_ids for reply in replies] == alone
    return [reply.speculation.accepted_tokens / LONG["max_tokens"] for reply in replies]


if __name__ == "__main__":
    layers = ["linear_attention", "full_attention", "linear_attention"]
    model = d3d.ring_target(num_hidden_layers=3, layer_types=layers).requires_grad_(False)
    with tempfile.TemporaryDirectory() as folder:
        target = tiny.save(model, Path(folder, "target"))
        drafters = {"D3D": d3d.save(d3d.train(model), Path(folder, "d3d"))}
        drafters["DSpark"] = dspark.Dspark("gated").fit(model, d3d.continuations(model)).save(Path(folder, "dspark"))
        for kind, drafter in drafters.items():
            greedy, hot = check_served(target, drafter)
            print(f"{kind}: equal tokens; once restarted it gave {greedy:.0%} greedy, and {hot:.0%} at temperature 1")
            assert min(greedy, hot) > 0.3
