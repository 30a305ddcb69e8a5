"""OpenAI's chat completions and completions. docs/http.md is their reference."""
