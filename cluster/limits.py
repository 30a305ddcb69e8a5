"""The most that one call may ask for. docs/http.md lists these; text/grammar.py has those of constraints."""

MAX_MESSAGE_BYTES = 8 * 1024 * 1024  # A gRPC message or an HTTP body.
MAX_PROMPT_CHARS = 4 * 1024 * 1024  # A prompt, or a chat's messages and tools together.
MAX_PREDICTION_CHARS = 1024 * 1024
MAX_CHAT_MESSAGES = 8192
MAX_TOOLS = 512
MAX_CHOICES = 128
MAX_STOP_STRINGS = 64
MAX_STOP_CHARS = 1024
MAX_STOP_TOKEN_IDS = 256
MAX_LOGPROBS = 20
MAX_RULE_K = 1024  # Finding the k best takes time that grows with its square.
MAX_BIASED_TOKENS = 4096
MAX_CACHE_SALT_CHARS = 1024

MAX_SEED = 2**64 - 1
MAX_BIAS = 100.0
MAX_ADDITIVE_PENALTY = 2.0
# Within these, a processed logit stays finite in float32.
MIN_TEMPERATURE, MAX_TEMPERATURE = 1e-12, 100.0
MIN_REPETITION_PENALTY, MAX_REPETITION_PENALTY = 0.01, 100.0
