"""The libraries behind `audit`, `batch`, `bench`, `pair` and `foredraft.serve`. None of them parses a command line."""
