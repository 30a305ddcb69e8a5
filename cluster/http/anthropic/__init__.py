"""Anthropic's Messages API. docs/responses-and-messages.md is its reference."""
