"""measure what a drafter and each acceptance rule do for a target, or rank drafters"""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any

from foredraft.cli.flags import distinct, listed, ranged
from foredraft.cluster.config import DEFAULT_TARGET, LOOKUP_DRAFTER, NO_DRAFTER, Config
from foredraft.decoding.errors import ForedraftError
from foredraft.decoding.request import SAMPLING_OPTIONS
from foredraft.tools.files import check_outputs
from foredraft.tools.pair.plan import BASELINE, Plan, parse_rule
from foredraft.tools.pair.prompts import DEFAULT_PROMPTS
from foredraft.tools.prompts import Prompt, read_prompts, select
from foredraft.tools.usage import UsageError, flag

_TEMPERATURES = SAMPLING_OPTIONS["temperature"].range

# The flags that make a plan. argparse is not told their defaults, so that `--load` can see which ones were given.
_MODELS = ("target", "drafter")  # Their defaults are the server's.
_DEFAULTS: dict[str, Any] = {
    "prompts": None,
    "per_category": None,
    "max_prompt_chars": None,
    "raw": False,
    "temperature": [[0, 1, 2, 4]],
    "top_k": [[0, 40]],
    "rule": [["rejection", "top_k=5", "margin=2"]],
    "max_tokens": 40,
    "repeats": 1,
    "seed": 1,
}
_RANKING_DEFAULTS = {"temperature": [[0, 1]], "max_tokens": 96}
_NOT_FOR_RANKING = ("drafter", "top_k", "rule", "repeats", "plot", "load", "retime")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count = ranged(int, 1, 1_000_000)

    add = parser.add_argument_group("models", "They are loaded into this process. No server is needed.").add_argument
    add("--target", metavar="M", help=f"a hub name, a folder or a GGUF model (default: {DEFAULT_TARGET})")
    add("--drafter", metavar="M", help=f"another model, or '{LOOKUP_DRAFTER}' (default: as for serve)")
    add(
        "--candidates", nargs="+", action="extend", metavar="M", help="rank these drafters, of any kind, by their speed"
    )
    add("--device", choices=("auto", "cpu", "cuda"), help="where both run (default: auto, a GPU if there is one)")
    add("--threads", type=ranged(int, 1, 1024), metavar="N", help="CPU threads (default: one for each core)")

    add = parser.add_argument_group("prompts", "Replies in the category 'python' are parsed, never run.").add_argument
    add("--prompts", type=Path, metavar="FILE", help="Spec-Bench JSONL, or a prompt a line (default: 18 of ours)")
    add("--per-category", type=count, metavar="N", help="take the first N of each category")
    add("--max-prompt-chars", type=count, metavar="N", help="leave out longer prompts")
    add("--raw", action="store_true", default=None, help="take each as a plain prompt, with no chat template")

    add = parser.add_argument_group("settings", "A LIST is separated by commas or spaces.").add_argument
    for name, parse, meaning in (
        ("temperature", listed(ranged(float, 0, _TEMPERATURES.high)), "0 is greedy"),
        ("top_k", listed(ranged(int, 0, 2**31 - 1)), "the sampler's filter; 0 keeps every token"),
        ("rule", _rules, "rejection, top_k=K or margin=DELTA, beside exact, which is always run"),
    ):
        text = f"{meaning} (default: {','.join(map(str, _DEFAULTS[name][0]))})"
        add(flag(name), type=parse, nargs="+", action="extend", metavar="LIST", help=text)
    add("--max-tokens", type=count, metavar="N", help=f"the longest reply (default: {_DEFAULTS['max_tokens']})")
    add("--repeats", type=count, metavar="N", help="seeds for each prompt and setting (default: 1)")
    add("--seed", type=ranged(int, 0, 2**53), metavar="N", help="of the first repeat (default: 1)")

    add = parser.add_argument_group("results", "The tables go to standard output in any case.").add_argument
    add("--json", type=Path, metavar="FILE", help="the plan, the costs, the figures and every reply")
    add("--plot", type=Path, metavar="FILE", help="the figures against temperature, as .png or .svg")
    add("--load", type=Path, metavar="FILE", help="take the replies from a saved --json instead of writing new ones")
    add("--retime", action="store_true", help="with --load: time the models' passes again, here and now")


def run(arguments: argparse.Namespace) -> None:
    outputs = {"json": arguments.json, "plot": arguments.plot}
    check_outputs(outputs, {"prompts": arguments.prompts, "load": arguments.load})
    if arguments.candidates:
        _rank(arguments)
    elif arguments.load:
        _report_saved(arguments)
    else:
        _measure(arguments)


def _measure(arguments: argparse.Namespace) -> None:
    plan = _read_plan(arguments)

    from foredraft.tools.pair.measure import measure
    from foredraft.tools.pair.models import Pair
    from foredraft.tools.pair.records import Results
    from foredraft.tools.pair.report import report

    pair = Pair(plan, arguments.device, arguments.threads)
    results = Results(plan, pair.fingerprint, pair.time_passes(), replies=[])
    try:
        measure(plan, pair, results.replies.extend)
    finally:
        if results.replies:
            report(results, arguments.json, arguments.plot)


def _rank(arguments: argparse.Namespace) -> None:
    if stray := [name for name in _NOT_FOR_RANKING if getattr(arguments, name)]:
        raise UsageError(f"{flag(stray[0])} cannot go with --candidates")
    flags = argparse.Namespace(**{"target": DEFAULT_TARGET} | _DEFAULTS | _RANKING_DEFAULTS | _given(arguments))
    names = [name.strip() for listed_names in arguments.candidates for name in listed_names.split(",") if name.strip()]
    pairs = [Config.model_validate({"target": flags.target, "drafter": name}) for name in names]
    candidates = tuple(dict.fromkeys(pair.drafter for pair in pairs))
    if not candidates or NO_DRAFTER in candidates:
        raise UsageError("--candidates takes drafters; each is measured against none in any case")
    prompts, temperatures = _prompts(flags), _temperatures(flags)

    from foredraft.tools.pair.ranking import Contest, Ranking, Standing
    from foredraft.tools.pair.standings import report

    contest = Contest(pairs[0].target, candidates, prompts, flags.raw, temperatures, flags.max_tokens, flags.seed)
    ranking, standings = Ranking(contest, arguments.device, arguments.threads), list[Standing]()
    try:
        standings.extend(ranking.standings())  # Ctrl-C keeps those that are done.
    finally:
        if standings:
            report(contest, standings, ranking.shares_device, arguments.json)
    if not any(standing.figures for standing in standings):
        raise ForedraftError("no candidate can draft for this target")


def _report_saved(arguments: argparse.Namespace) -> None:
    from foredraft.tools.pair.records import read_results
    from foredraft.tools.pair.report import report

    if given := _given(arguments):
        raise UsageError(f"{flag(next(iter(given)))} cannot go with --load, whose replies are already written")
    if not arguments.retime and (arguments.device or arguments.threads):
        raise UsageError("with --load, --device and --threads need --retime")
    results = read_results(arguments.load)
    if arguments.retime:
        from foredraft.tools.pair.models import Pair

        results = replace(results, costs=Pair(results.plan, arguments.device, arguments.threads).time_passes())
    report(results, arguments.json, arguments.plot)


def _read_plan(arguments: argparse.Namespace) -> Plan:
    if arguments.retime:
        raise UsageError("--retime needs --load")
    flags = argparse.Namespace(**_DEFAULTS | _given(arguments))
    models = Config.model_validate({name: getattr(flags, name) for name in _MODELS if name in flags})
    rules = tuple(dict.fromkeys([BASELINE, *(rule for rules in flags.rule for rule in rules)]))
    if models.drafter == NO_DRAFTER:
        raise UsageError("--drafter none proposes nothing, so there is nothing to measure")
    if models.drafter == LOOKUP_DRAFTER:
        if arguments.rule and len(rules) > 1:
            raise UsageError(f"the rule {rules[1]} needs a draft model; ngram lookup works with exact alone")
        rules = (BASELINE,)
    return Plan(
        target=models.target,
        drafter=models.drafter,
        prompts=_prompts(flags),
        raw=flags.raw,
        temperatures=_temperatures(flags),
        top_ks=tuple(sorted(distinct(flags.top_k))),
        rules=rules,
        max_tokens=flags.max_tokens,
        repeats=flags.repeats,
        seed=flags.seed,
    )


def _temperatures(flags: argparse.Namespace) -> tuple[float, ...]:
    temperatures = tuple(sorted(map(float, distinct(flags.temperature))))
    if any(temperature not in _TEMPERATURES for temperature in temperatures):
        raise UsageError(f"a temperature must be 0 (greedy) or at least {_TEMPERATURES.low}")
    return temperatures


def _prompts(flags: argparse.Namespace) -> tuple[Prompt, ...]:
    prompts = read_prompts(flags.prompts) if flags.prompts else DEFAULT_PROMPTS
    if any(prompt.prediction for prompt in prompts):
        raise ForedraftError(f"{flags.prompts} has predictions, which are not measured here: remove them, or use bench")
    return tuple(select(prompts, flags.per_category, flags.max_prompt_chars))


def _given(arguments: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name in (*_MODELS, *_DEFAULTS) if (value := getattr(arguments, name)) is not None}


def _rules(text: str) -> list[str]:
    names = [name.strip() for name in text.removesuffix(",").split(",")]
    try:
        for name in names:
            parse_rule(name)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return names
