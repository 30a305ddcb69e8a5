"""measure what a drafter and each acceptance rule do for a target"""

from foredraft.cli.pair.command import add_arguments, run

__all__ = ["add_arguments", "run"]
