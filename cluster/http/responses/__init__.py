"""OpenAI's Responses API, with no stored state. docs/responses-and-messages.md is its reference."""
