"""The most that one caller may ask for or hold. docs/limits.md lists these.

`Sampling` declares the ranges of its own options, and text/grammars/constraints.py has the limits of constraints.
"""

# What may wait in one proxy. Past a count, the oldest gives way.
MAX_UNFINISHED_UPLOADS, UPLOAD_SECONDS = 128, 120
MAX_WATCHES, WATCH_SECONDS = 4096, 3600
READER_SECONDS = 600  # For which a client may read nothing, once every buffer on the way is full.
MAX_HELD_BYTES = 512 * 1024 * 1024  # The requests of all open calls together.

MAX_OPEN_TOKENIZE_CALLS = 512  # In one replica.

# Of one call.
MAX_REPLY_LOGPROBS = 3_000_000  # Of all choices and positions, the alternatives included.
MAX_ECHOED_LOGPROBS = 600_000  # Those of the prompts, which are all held at once.
MAX_MESSAGE_BYTES = 8 * 1024 * 1024  # A gRPC message or an HTTP body.
MAX_JSON_VALUES = 256 * 1024  # In a body; and in a chat, once the JSON within its strings is parsed too.
MAX_GRPC_FIELDS = 128 * 1024  # At any depth. A list of token ids is one.
MAX_TOKEN_IDS = 2 * 1024 * 1024  # In a request, origins included, and in a reply of Tokenize.
MAX_PROMPT_CHARS = 4 * 1024 * 1024  # All prompts, or a chat's messages and tools together.
MAX_PREDICTION_CHARS = 1024 * 1024
MAX_CHAT_MESSAGES = 8192
MAX_TOOLS = 512
MAX_TOOL_CALLS = 8192  # In all of a chat. Each is answered by a message.
MAX_CHOICES = 128  # Of all prompts.
MAX_STOP_STRINGS = 64
MAX_STOP_CHARS = 1024
MAX_STOP_TOKEN_IDS = 256
MAX_LOGPROBS = 20
MAX_RULE_K = 1024
MAX_BIASED_TOKENS = 4096
MAX_CACHE_SALT_CHARS = 1024
