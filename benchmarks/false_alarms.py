"""Count the accusations in audits of an honest provider, and of one with a hidden top-k as a control.

The provider is a simulation: a tiny random model, sampled in this process. Each run has fresh noise and prompts.

PYTHONPATH=tests python benchmarks/false_alarms.py
"""

import argparse
import tempfile
from collections import Counter

import numpy as np
from scipy.stats import binomtest

from foredraft.cli.audit import provider
from foredraft.models.loading import load_target
from foredraft.text.tokenizer import Tokenizer
from foredraft.tools.audit.judge import judge
from foredraft.tools.audit.reference import Reference
from foredraft.tools.audit.verdict import Verdict
from support import babbler


def top_k_40(logits: np.ndarray, temperatures: np.ndarray, noise: np.ndarray) -> np.ndarray:
    return babbler.honest(np.where(logits >= np.sort(logits)[:, [-40]], logits, -np.inf), temperatures, noise)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--requests", type=int, default=64)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        babbler.save(babbler.model(), folder)
        tokenizer, runner = Tokenizer.load(folder), load_target(folder).runner
    reference = Reference(tokenizer, runner)

    for name, pick, runs in (("honest", babbler.honest, arguments.runs), ("top-k 40", top_k_40, arguments.runs // 10)):
        findings, tokens = [], 0
        for seed in range(runs):
            samples = babbler.provide(runner, tokenizer, arguments.requests, provider.MAX_TOKENS, seed, pick)
            findings.append(judge(reference.read(samples), provider.LEVEL, provider.ROUNDING))
            tokens += sum(sample.completion_tokens for sample in samples)
        verdicts = Counter(finding.verdict for finding in findings)
        interval = binomtest(verdicts[Verdict.INCONSISTENT], runs).proportion_ci()
        unsure = sum(finding.unsure_replies for finding in findings) / (runs * arguments.requests)
        print(f"{name}: {runs} runs of {tokens / runs:.0f} tokens; {unsure:.0%} of replies not surely re-tokenised")
        print("  " + ", ".join(f"{verdicts[verdict]} {verdict.name.lower()}" for verdict in Verdict))
        print(
            f"  accused: {interval.low:.1%} to {interval.high:.1%} (95% interval), at a level of {provider.LEVEL:.0%}"
        )
        print(f"  least p-value: {min(finding.p_value for finding in findings):.2g}")


if __name__ == "__main__":
    main()
