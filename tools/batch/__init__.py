"""Answering a file of requests in OpenAI's batch format. docs/batch.md is its reference."""
