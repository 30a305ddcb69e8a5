"""The foredraft command."""
