"""Trained tiny heads through a real server, for a hybrid target.

In tests/, `python -m support.served_heads` serves each kind. With the folder of llama.cpp as its argument, it instead
has that project's converter write a GGUF file for each family with an MTP head, and compares the draft logits.
"""

import runpy
import sys
import tempfile
from pathlib import Path

from support import heads, tiny
from support.server import Server

PROMPT = list(range(100, 140))
LONG = {"max_tokens": 120, "ignore_eos": True, "seed": 5}


def check_served(kind, folder, *flags):
    """Returns the share of the tokens that the head gave, greedy and at temperature 1."""
    target, head = heads.trained(kind)
    drafter, name = head.save(target, folder)
    with Server("--target", name, "--drafter", drafter, *flags) as server:

        def ask(mode, temperature, **options):
            return server.client.generate(PROMPT, **LONG, mode=mode, temperature=temperature, **options)

        alone = [ask("off", temperature).token_ids for temperature in (0, 1)]
        for mode in ("serial", "pipelined", "auto"):
            replies = [ask(mode, temperature) for temperature in (0, 1)]
            assert [reply.token_ids for reply in replies] == alone
            assert all(reply.guarantee == "SAME_TOKENS" and reply.usage.cached_tokens for reply in replies)
        for rule in ({"rule": "rejection"}, {"rule": "top_k", "k": 3}):
            speculation = ask("auto", 1, **rule).speculation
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
    shares = [reply.speculation.accepted_tokens / LONG["max_tokens"] for reply in replies]
    assert min(shares) > 0.3
    return shares


def check_converted(family, folder, llama_cpp, kind):
    """Returns the largest error of a draft logit, from a file whose matrices are of that `kind`."""
    from conversion.base import TextModel

    TextModel.get_vocab_base_pre = lambda *_: "gpt-2"  # It knows tokenizers by a hash, and not the tiny one.
    TextModel._set_vocab_glm = TextModel._set_vocab_gpt2
    target = tiny.model(
        family, intermediate_size=128, vocab_size=384, **({} if family == "glm4_moe" else {"mtp_num_hidden_layers": 1})
    )
    head, file = heads.Mtp(target), str(folder / "model.gguf")
    sys.argv = ["", head.save(target, folder)[1], "--outfile", file, "--outtype", kind]
    runpy.run_path(str(Path(llama_cpp, "convert_hf_to_gguf.py")), run_name="__main__")
    return heads.largest_error(heads.chain(head, target, heads.TEXT, 4), "mtp", file)


if __name__ == "__main__":
    if sys.argv[1:]:
        llama_cpp = sys.argv[1]
        sys.path[:0] = [llama_cpp, f"{llama_cpp}/gguf-py"]
        for family in ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "glm4_moe"):
            with tempfile.TemporaryDirectory() as folder:
                exact, rounded = (check_converted(family, Path(folder), llama_cpp, kind) for kind in ("f32", "q8_0"))
            print(f"{family}: the draft logits differ by at most {exact:.4f} in F32, and {rounded:.2f} in Q8_0")
            assert exact < 0.02
    else:
        for kind, flags in (("MTP", ["--quantization", "int8"]), ("EAGLE-3", ["--tensor-parallel", 2])):
            with tempfile.TemporaryDirectory() as folder:
                greedy, hot = check_served(kind, Path(folder), *flags)
            print(f"{kind}: equal tokens; the restarted head gave {greedy:.0%} greedy, and {hot:.0%} at temperature 1")
