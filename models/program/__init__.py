"""The one description of a model: a list of operations, which a family records and a back end runs."""
