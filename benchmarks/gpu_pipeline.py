"""Time one request through both real loops, as two processes without Ray, on random weights of real shapes.

    python benchmarks/gpu_pipeline.py [--target qwen3-8b --drafter qwen3-0.6b] [--chances 0.75 0.12 0.03 0.02]

Both models do all of their work, but the drafter's answers are replaced: the target's token is its first guess, its
second and so on with the given chances. So the acceptance is imposed, and says nothing of any real pair. The drafter
takes the second card if there is one. The floor is the bytes that a pass must read, over the speed of a copy.

It fails unless every side writes the text of mode off.
"""

import argparse
import random
import sys
import time
import uuid
from collections import defaultdict
from contextlib import closing
from dataclasses import dataclass, replace

import torch
from gpu_shapes import SHAPES
from gpu_steps import Step, bandwidth
from random_loops import DrafterProcess, RandomTarget

from foredraft.decoding.output import Stats
from foredraft.decoding.request import Mode, Request, Sampling, Speculation, Submission
from foredraft.models.runner import MAX_TOP_TOKENS

# SmolLM2-135M's, drafting greedily for the 1.7B on Spec-Bench. Only the sum of the last two was measured.
CHANCES = [0.75, 0.12, 0.03, 0.02]
# Decoded greedily, random weights fall into a loop, which the drafter's lookup would guess at a rate of its own.
SAMPLING = Sampling(temperature=1, top_k=50)
PATIENCE_SECONDS = 60  # For the next token.


@dataclass
class Reply:
    tokens: list[int]
    seconds: float  # From the first token to the last, so without the prompt.
    timed_tokens: int  # Those that came in that time.
    stats: Stats
    judged: int  # Proposals,
    kept: int  # and those of them that were the target's pick.


def sides(windows):
    """Mode off comes first, since the drafter is taught its text."""
    fixed = [Speculation(mode, window) for mode in (Mode.SERIAL, Mode.PIPELINED) for window in windows]
    named = {f"{each.mode.value}, {each.max_draft_tokens}": each for each in fixed}
    return {"off": Speculation(Mode.OFF), **named, "default": Speculation()}


def generate(loop, request):
    """Runs the request alone, under a new id and with none of its prompt cached."""
    name, before = uuid.uuid4().hex, loop.poll(timeout=0)
    loop.submit([Submission(replace(request, id=name, cache_salt=name), ())])
    deltas, times = [], []
    while not (deltas and deltas[-1].last):
        report = loop.poll(PATIENCE_SECONDS)
        if not report.deltas:
            sys.exit(f"no token came for {PATIENCE_SECONDS} s")
        deltas += report.deltas
        times.append(time.perf_counter())
    if deltas[-1].error:
        sys.exit(f"the request failed: {deltas[-1].error}")
    tokens = [token.id for delta in deltas for token in delta.tokens]
    judged, kept = sum(report.judged) - sum(before.judged), sum(report.kept) - sum(before.kept)
    return Reply(tokens, times[-1] - times[0], len(tokens) - len(deltas[0].tokens), deltas[-1].stats, judged, kept)


def take_turns(loop, drafter, vocab_size, options):
    """Each side's reply to each prompt."""
    replies = defaultdict(list)
    for seed in range(1 + options.prompts):
        prompt = tuple(random.Random(seed).choices(range(vocab_size), k=options.context))
        request = Request("", prompt, options.tokens, replace(SAMPLING, seed=seed))
        for side, speculation in sides(options.windows).items():
            replies[side].append(generate(loop, replace(request, speculation=speculation)))
            if side == "off":
                drafter.call("teach", request, replies[side][-1].tokens).result()
    return replies


def print_table(replies, floor_seconds):
    """The first prompt is left out: during it the loops connect, and the controller learns the costs."""
    print("| mode, window | tokens/s | × off | × floor | tokens a pass | proposals kept | windows ready |")
    print("|---" * 7 + "|")
    rates = {}
    for side, (_, *own) in replies.items():
        rate = rates[side] = sum(reply.timed_tokens for reply in own) / sum(reply.seconds for reply in own)
        stats, judged = sum((reply.stats for reply in own), Stats()), sum(reply.judged for reply in own)
        passes = stats.target_passes - len(own)  # Without those that ended a prompt, and gave one token each.
        ratios = rate / rates["off"], rate * floor_seconds, sum(len(reply.tokens) - 1 for reply in own) / passes
        shares = sum(reply.kept for reply in own) / max(judged, 1), stats.ready_windows / passes
        cells = [side, f"{rate:.1f}", *(f"{ratio:.2f}" for ratio in ratios), *(f"{share:.0%}" for share in shares)]
        print("|", " | ".join(cells), "|")


def faults(replies):
    """Why the table cannot be trusted."""
    for side, own in replies.items():
        for number, (reply, plain) in enumerate(zip(own, replies["off"], strict=True)):
            if reply.tokens != plain.tokens:
                yield f"{side}: the text for prompt {number} differs from that of mode off"
        must_draft = side not in ("off", "default")
        if must_draft and not any(reply.kept for reply in own[1:]):
            yield f"{side}: no proposal was kept"


def measure(drafter, options):
    """Starts both loops in a server's order, prints the table, and returns the faults."""
    on_card = options.device == "cuda"
    shares_device = on_card and torch.cuda.device_count() == 1
    loading = drafter.call("load", options.drafter, options.device, 0 if shares_device else 1, options.chances)
    average_step = Step(1, 1, options.context + options.tokens // 2)
    target = RandomTarget(options.target, options.layers, options.device, average_step)
    drafter_page_bytes = loading.result()
    speed = bandwidth(options.device, repeats=10)  # Only now is the card idle.
    floor_seconds = target.bytes_read / speed

    cache_tokens = 2 * (options.context + options.tokens)  # With room for the runners-up.
    info = target.loop.start(1, cache_tokens, shares_device, drafter_page_bytes)
    target.loop.connect(drafter.call("start", info, shares_device).result(), incarnation=0)

    place = f"{1 if shares_device else 2} x {torch.cuda.get_device_name()}" if on_card else "the CPU"
    print(f"{options.drafter} drafts for {options.target} on {place}, with random weights")
    print(f"Imposed: the target's token is guess 1, 2, ... with the chances {', '.join(map(str, options.chances))}")
    print(f"A copy moves {speed / 1e9:.0f} GB/s: the floor is {1e3 * floor_seconds:.2f} ms a pass, ", end="")
    print(f"or {1 / floor_seconds:.0f} tokens/s without drafts\n")
    replies = take_turns(target.loop, drafter, info.vocab_size, options)
    print_table(replies, floor_seconds)

    warnings = {"target": target.runner.warning, "drafter": drafter.call("warning").result()}
    target.loop.connect(None, incarnation=1)  # Else it would go on dialing once the drafter has ended.
    return [*faults(replies), *(f"the {role}: {warning}" for role, warning in warnings.items() if warning)]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--target", choices=SHAPES, default="qwen3-8b")
    parser.add_argument("--drafter", choices=SHAPES, default="qwen3-0.6b")
    parser.add_argument("--layers", type=int, help="fewer layers for the target: the card must hold its weights twice")
    parser.add_argument("--chances", nargs="+", type=float, default=CHANCES, help="the first is the acceptance rate")
    parser.add_argument("--windows", nargs="+", type=int, default=[2, 4], help="for the modes serial and pipelined")
    parser.add_argument("--prompts", type=int, default=3, help="after one to warm up")
    parser.add_argument("--context", type=int, default=1000, help="the tokens of a prompt")
    parser.add_argument("--tokens", type=int, default=256, help="of a reply")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu takes the CPU's kernels")
    options = parser.parse_args(arguments)
    chances = options.chances
    in_order = chances == sorted(chances, reverse=True)
    if not (in_order and chances[-1] > 0 and sum(chances) <= 1 and len(chances) <= MAX_TOP_TOKENS):
        parser.error(f"--chances takes up to {MAX_TOP_TOKENS} above 0, the largest first, that add up to at most 1")

    with closing(DrafterProcess()) as drafter:
        if found := measure(drafter, options):
            sys.exit("\n".join(found))
    print("\nThe texts were identical.")


if __name__ == "__main__":
    main()
