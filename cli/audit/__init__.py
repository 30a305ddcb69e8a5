"""check a receipt, or test whether a provider serves the model that it names"""

from foredraft.cli.audit.command import add_arguments, run

__all__ = ["add_arguments", "run"]
