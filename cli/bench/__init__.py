"""compare the speed of servers, or of one server's modes"""

from foredraft.cli.bench.command import add_arguments, run

__all__ = ["add_arguments", "run"]
