"""The structure of a chat's reply: its thought, its content and its tool calls."""
