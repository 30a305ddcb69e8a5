"""The architectures that Foredraft serves. Each is one function, which records its program."""
