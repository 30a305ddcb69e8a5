from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Mode(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    MODE_UNSPECIFIED: _ClassVar[Mode]
    MODE_OFF: _ClassVar[Mode]
    MODE_SERIAL: _ClassVar[Mode]
    MODE_PIPELINED: _ClassVar[Mode]

class Origin(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ORIGIN_UNSPECIFIED: _ClassVar[Origin]
    ORIGIN_ALONE: _ClassVar[Origin]
    ORIGIN_ACCEPTED: _ClassVar[Origin]
    ORIGIN_CORRECTED: _ClassVar[Origin]
    ORIGIN_RELAXED: _ClassVar[Origin]

class FinishReason(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    FINISH_REASON_UNSPECIFIED: _ClassVar[FinishReason]
    FINISH_REASON_STOP: _ClassVar[FinishReason]
    FINISH_REASON_LENGTH: _ClassVar[FinishReason]

class Guarantee(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    GUARANTEE_UNSPECIFIED: _ClassVar[Guarantee]
    SAME_TOKENS: _ClassVar[Guarantee]
    SAME_DISTRIBUTION: _ClassVar[Guarantee]
    APPROXIMATE: _ClassVar[Guarantee]

class Signed(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    SIGNED_UNSPECIFIED: _ClassVar[Signed]
    SIGNED_NOT: _ClassVar[Signed]
    SIGNED_INVALID: _ClassVar[Signed]
    SIGNED_BY_UNKNOWN_KEY: _ClassVar[Signed]
    SIGNED_BY_TRUSTED_KEY: _ClassVar[Signed]

class Verdict(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    VERDICT_UNSPECIFIED: _ClassVar[Verdict]
    VERDICT_CONSISTENT: _ClassVar[Verdict]
    VERDICT_INCONSISTENT: _ClassVar[Verdict]
    VERDICT_INCONCLUSIVE: _ClassVar[Verdict]

class Excuse(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    EXCUSE_UNSPECIFIED: _ClassVar[Excuse]
    EXCUSE_NONE: _ClassVar[Excuse]
    EXCUSE_RULE: _ClassVar[Excuse]
    EXCUSE_ROUNDING: _ClassVar[Excuse]
    EXCUSE_UNPROVEN: _ClassVar[Excuse]
MODE_UNSPECIFIED: Mode
MODE_OFF: Mode
MODE_SERIAL: Mode
MODE_PIPELINED: Mode
ORIGIN_UNSPECIFIED: Origin
ORIGIN_ALONE: Origin
ORIGIN_ACCEPTED: Origin
ORIGIN_CORRECTED: Origin
ORIGIN_RELAXED: Origin
FINISH_REASON_UNSPECIFIED: FinishReason
FINISH_REASON_STOP: FinishReason
FINISH_REASON_LENGTH: FinishReason
GUARANTEE_UNSPECIFIED: Guarantee
SAME_TOKENS: Guarantee
SAME_DISTRIBUTION: Guarantee
APPROXIMATE: Guarantee
SIGNED_UNSPECIFIED: Signed
SIGNED_NOT: Signed
SIGNED_INVALID: Signed
SIGNED_BY_UNKNOWN_KEY: Signed
SIGNED_BY_TRUSTED_KEY: Signed
VERDICT_UNSPECIFIED: Verdict
VERDICT_CONSISTENT: Verdict
VERDICT_INCONSISTENT: Verdict
VERDICT_INCONCLUSIVE: Verdict
EXCUSE_UNSPECIFIED: Excuse
EXCUSE_NONE: Excuse
EXCUSE_RULE: Excuse
EXCUSE_ROUNDING: Excuse
EXCUSE_UNPROVEN: Excuse

class GenerateRequest(_message.Message):
    __slots__ = ("prompt", "tokens", "chat", "sampling", "stopping", "speculation", "logprobs", "constraint", "model", "n", "cache_salt", "resume", "receipt", "echo", "more_prompts", "expected_fingerprint")
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    CHAT_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    STOPPING_FIELD_NUMBER: _ClassVar[int]
    SPECULATION_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    CONSTRAINT_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    N_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    RESUME_FIELD_NUMBER: _ClassVar[int]
    RECEIPT_FIELD_NUMBER: _ClassVar[int]
    ECHO_FIELD_NUMBER: _ClassVar[int]
    MORE_PROMPTS_FIELD_NUMBER: _ClassVar[int]
    EXPECTED_FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    prompt: str
    tokens: Tokens
    chat: Chat
    sampling: Sampling
    stopping: Stopping
    speculation: Speculation
    logprobs: int
    constraint: Constraint
    model: str
    n: int
    cache_salt: str
    resume: Resume
    receipt: bool
    echo: bool
    more_prompts: _containers.RepeatedCompositeFieldContainer[Prompt]
    expected_fingerprint: str
    def __init__(self, prompt: _Optional[str] = ..., tokens: _Optional[_Union[Tokens, _Mapping]] = ..., chat: _Optional[_Union[Chat, _Mapping]] = ..., sampling: _Optional[_Union[Sampling, _Mapping]] = ..., stopping: _Optional[_Union[Stopping, _Mapping]] = ..., speculation: _Optional[_Union[Speculation, _Mapping]] = ..., logprobs: _Optional[int] = ..., constraint: _Optional[_Union[Constraint, _Mapping]] = ..., model: _Optional[str] = ..., n: _Optional[int] = ..., cache_salt: _Optional[str] = ..., resume: _Optional[_Union[Resume, _Mapping]] = ..., receipt: _Optional[bool] = ..., echo: _Optional[bool] = ..., more_prompts: _Optional[_Iterable[_Union[Prompt, _Mapping]]] = ..., expected_fingerprint: _Optional[str] = ...) -> None: ...

class Prompt(_message.Message):
    __slots__ = ("prompt", "tokens")
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    prompt: str
    tokens: Tokens
    def __init__(self, prompt: _Optional[str] = ..., tokens: _Optional[_Union[Tokens, _Mapping]] = ...) -> None: ...

class Resume(_message.Message):
    __slots__ = ("fingerprint", "request_digest", "choices")
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    REQUEST_DIGEST_FIELD_NUMBER: _ClassVar[int]
    CHOICES_FIELD_NUMBER: _ClassVar[int]
    fingerprint: str
    request_digest: str
    choices: _containers.RepeatedCompositeFieldContainer[Progress]
    def __init__(self, fingerprint: _Optional[str] = ..., request_digest: _Optional[str] = ..., choices: _Optional[_Iterable[_Union[Progress, _Mapping]]] = ...) -> None: ...

class Progress(_message.Message):
    __slots__ = ("index", "token_ids", "origins", "finished")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    ORIGINS_FIELD_NUMBER: _ClassVar[int]
    FINISHED_FIELD_NUMBER: _ClassVar[int]
    index: int
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    origins: _containers.RepeatedScalarFieldContainer[Origin]
    finished: bool
    def __init__(self, index: _Optional[int] = ..., token_ids: _Optional[_Iterable[int]] = ..., origins: _Optional[_Iterable[_Union[Origin, str]]] = ..., finished: _Optional[bool] = ...) -> None: ...

class Tokens(_message.Message):
    __slots__ = ("ids",)
    IDS_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, ids: _Optional[_Iterable[int]] = ...) -> None: ...

class Chat(_message.Message):
    __slots__ = ("messages", "tools", "tool_choice", "tool_name", "parallel_tool_calls", "stream_tool_calls", "separate_reasoning", "reasoning_effort", "thinking_token_budget", "chat_template_kwargs", "add_generation_prompt", "continue_final_message", "date")
    MESSAGES_FIELD_NUMBER: _ClassVar[int]
    TOOLS_FIELD_NUMBER: _ClassVar[int]
    TOOL_CHOICE_FIELD_NUMBER: _ClassVar[int]
    TOOL_NAME_FIELD_NUMBER: _ClassVar[int]
    PARALLEL_TOOL_CALLS_FIELD_NUMBER: _ClassVar[int]
    STREAM_TOOL_CALLS_FIELD_NUMBER: _ClassVar[int]
    SEPARATE_REASONING_FIELD_NUMBER: _ClassVar[int]
    REASONING_EFFORT_FIELD_NUMBER: _ClassVar[int]
    THINKING_TOKEN_BUDGET_FIELD_NUMBER: _ClassVar[int]
    CHAT_TEMPLATE_KWARGS_FIELD_NUMBER: _ClassVar[int]
    ADD_GENERATION_PROMPT_FIELD_NUMBER: _ClassVar[int]
    CONTINUE_FINAL_MESSAGE_FIELD_NUMBER: _ClassVar[int]
    DATE_FIELD_NUMBER: _ClassVar[int]
    messages: _containers.RepeatedCompositeFieldContainer[ChatMessage]
    tools: _containers.RepeatedCompositeFieldContainer[Tool]
    tool_choice: str
    tool_name: str
    parallel_tool_calls: bool
    stream_tool_calls: bool
    separate_reasoning: bool
    reasoning_effort: str
    thinking_token_budget: int
    chat_template_kwargs: str
    add_generation_prompt: bool
    continue_final_message: bool
    date: str
    def __init__(self, messages: _Optional[_Iterable[_Union[ChatMessage, _Mapping]]] = ..., tools: _Optional[_Iterable[_Union[Tool, _Mapping]]] = ..., tool_choice: _Optional[str] = ..., tool_name: _Optional[str] = ..., parallel_tool_calls: _Optional[bool] = ..., stream_tool_calls: _Optional[bool] = ..., separate_reasoning: _Optional[bool] = ..., reasoning_effort: _Optional[str] = ..., thinking_token_budget: _Optional[int] = ..., chat_template_kwargs: _Optional[str] = ..., add_generation_prompt: _Optional[bool] = ..., continue_final_message: _Optional[bool] = ..., date: _Optional[str] = ...) -> None: ...

class ChatMessage(_message.Message):
    __slots__ = ("role", "content", "name", "tool_calls", "tool_call_id", "reasoning_content")
    ROLE_FIELD_NUMBER: _ClassVar[int]
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    TOOL_CALLS_FIELD_NUMBER: _ClassVar[int]
    TOOL_CALL_ID_FIELD_NUMBER: _ClassVar[int]
    REASONING_CONTENT_FIELD_NUMBER: _ClassVar[int]
    role: str
    content: str
    name: str
    tool_calls: _containers.RepeatedCompositeFieldContainer[ToolCall]
    tool_call_id: str
    reasoning_content: str
    def __init__(self, role: _Optional[str] = ..., content: _Optional[str] = ..., name: _Optional[str] = ..., tool_calls: _Optional[_Iterable[_Union[ToolCall, _Mapping]]] = ..., tool_call_id: _Optional[str] = ..., reasoning_content: _Optional[str] = ...) -> None: ...

class Tool(_message.Message):
    __slots__ = ("name", "description", "parameters", "strict")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    STRICT_FIELD_NUMBER: _ClassVar[int]
    name: str
    description: str
    parameters: str
    strict: bool
    def __init__(self, name: _Optional[str] = ..., description: _Optional[str] = ..., parameters: _Optional[str] = ..., strict: _Optional[bool] = ...) -> None: ...

class ToolCall(_message.Message):
    __slots__ = ("id", "name", "arguments")
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    ARGUMENTS_FIELD_NUMBER: _ClassVar[int]
    id: str
    name: str
    arguments: str
    def __init__(self, id: _Optional[str] = ..., name: _Optional[str] = ..., arguments: _Optional[str] = ...) -> None: ...

class ToolCallPart(_message.Message):
    __slots__ = ("index", "id", "name", "arguments", "complete")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    ARGUMENTS_FIELD_NUMBER: _ClassVar[int]
    COMPLETE_FIELD_NUMBER: _ClassVar[int]
    index: int
    id: str
    name: str
    arguments: str
    complete: bool
    def __init__(self, index: _Optional[int] = ..., id: _Optional[str] = ..., name: _Optional[str] = ..., arguments: _Optional[str] = ..., complete: _Optional[bool] = ...) -> None: ...

class Sampling(_message.Message):
    __slots__ = ("temperature", "top_p", "top_k", "min_p", "seed", "repetition_penalty", "presence_penalty", "frequency_penalty", "logit_bias")
    class LogitBiasEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_PENALTY_FIELD_NUMBER: _ClassVar[int]
    FREQUENCY_PENALTY_FIELD_NUMBER: _ClassVar[int]
    LOGIT_BIAS_FIELD_NUMBER: _ClassVar[int]
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    seed: int
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logit_bias: _containers.ScalarMap[int, float]
    def __init__(self, temperature: _Optional[float] = ..., top_p: _Optional[float] = ..., top_k: _Optional[int] = ..., min_p: _Optional[float] = ..., seed: _Optional[int] = ..., repetition_penalty: _Optional[float] = ..., presence_penalty: _Optional[float] = ..., frequency_penalty: _Optional[float] = ..., logit_bias: _Optional[_Mapping[int, float]] = ...) -> None: ...

class Stopping(_message.Message):
    __slots__ = ("max_tokens", "min_tokens", "stop", "stop_token_ids", "ignore_eos")
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MIN_TOKENS_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    STOP_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    IGNORE_EOS_FIELD_NUMBER: _ClassVar[int]
    max_tokens: int
    min_tokens: int
    stop: _containers.RepeatedScalarFieldContainer[str]
    stop_token_ids: _containers.RepeatedScalarFieldContainer[int]
    ignore_eos: bool
    def __init__(self, max_tokens: _Optional[int] = ..., min_tokens: _Optional[int] = ..., stop: _Optional[_Iterable[str]] = ..., stop_token_ids: _Optional[_Iterable[int]] = ..., ignore_eos: _Optional[bool] = ...) -> None: ...

class Speculation(_message.Message):
    __slots__ = ("mode", "max_draft_tokens", "exact", "rejection", "top_k", "margin", "prediction")
    MODE_FIELD_NUMBER: _ClassVar[int]
    MAX_DRAFT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    EXACT_FIELD_NUMBER: _ClassVar[int]
    REJECTION_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    MARGIN_FIELD_NUMBER: _ClassVar[int]
    PREDICTION_FIELD_NUMBER: _ClassVar[int]
    mode: Mode
    max_draft_tokens: int
    exact: Exact
    rejection: Rejection
    top_k: TopK
    margin: Margin
    prediction: str
    def __init__(self, mode: _Optional[_Union[Mode, str]] = ..., max_draft_tokens: _Optional[int] = ..., exact: _Optional[_Union[Exact, _Mapping]] = ..., rejection: _Optional[_Union[Rejection, _Mapping]] = ..., top_k: _Optional[_Union[TopK, _Mapping]] = ..., margin: _Optional[_Union[Margin, _Mapping]] = ..., prediction: _Optional[str] = ...) -> None: ...

class Exact(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Rejection(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class TopK(_message.Message):
    __slots__ = ("k",)
    K_FIELD_NUMBER: _ClassVar[int]
    k: int
    def __init__(self, k: _Optional[int] = ...) -> None: ...

class Margin(_message.Message):
    __slots__ = ("delta",)
    DELTA_FIELD_NUMBER: _ClassVar[int]
    delta: float
    def __init__(self, delta: _Optional[float] = ...) -> None: ...

class Constraint(_message.Message):
    __slots__ = ("json_schema", "regex")
    JSON_SCHEMA_FIELD_NUMBER: _ClassVar[int]
    REGEX_FIELD_NUMBER: _ClassVar[int]
    json_schema: str
    regex: str
    def __init__(self, json_schema: _Optional[str] = ..., regex: _Optional[str] = ...) -> None: ...

class GenerateResponse(_message.Message):
    __slots__ = ("index", "text", "token_ids", "logprobs", "origins", "content", "reasoning_content", "tool_calls", "echo", "seed", "fingerprint", "request_digest", "date", "finish_reason", "guarantee", "usage", "speculation", "receipt", "other_choices")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    ORIGINS_FIELD_NUMBER: _ClassVar[int]
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    REASONING_CONTENT_FIELD_NUMBER: _ClassVar[int]
    TOOL_CALLS_FIELD_NUMBER: _ClassVar[int]
    ECHO_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    REQUEST_DIGEST_FIELD_NUMBER: _ClassVar[int]
    DATE_FIELD_NUMBER: _ClassVar[int]
    FINISH_REASON_FIELD_NUMBER: _ClassVar[int]
    GUARANTEE_FIELD_NUMBER: _ClassVar[int]
    USAGE_FIELD_NUMBER: _ClassVar[int]
    SPECULATION_FIELD_NUMBER: _ClassVar[int]
    RECEIPT_FIELD_NUMBER: _ClassVar[int]
    OTHER_CHOICES_FIELD_NUMBER: _ClassVar[int]
    index: int
    text: str
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    logprobs: _containers.RepeatedCompositeFieldContainer[Logprob]
    origins: _containers.RepeatedScalarFieldContainer[Origin]
    content: str
    reasoning_content: str
    tool_calls: _containers.RepeatedCompositeFieldContainer[ToolCallPart]
    echo: Echo
    seed: int
    fingerprint: str
    request_digest: str
    date: str
    finish_reason: FinishReason
    guarantee: Guarantee
    usage: Usage
    speculation: SpeculationStats
    receipt: Receipt
    other_choices: _containers.RepeatedCompositeFieldContainer[GenerateResponse]
    def __init__(self, index: _Optional[int] = ..., text: _Optional[str] = ..., token_ids: _Optional[_Iterable[int]] = ..., logprobs: _Optional[_Iterable[_Union[Logprob, _Mapping]]] = ..., origins: _Optional[_Iterable[_Union[Origin, str]]] = ..., content: _Optional[str] = ..., reasoning_content: _Optional[str] = ..., tool_calls: _Optional[_Iterable[_Union[ToolCallPart, _Mapping]]] = ..., echo: _Optional[_Union[Echo, _Mapping]] = ..., seed: _Optional[int] = ..., fingerprint: _Optional[str] = ..., request_digest: _Optional[str] = ..., date: _Optional[str] = ..., finish_reason: _Optional[_Union[FinishReason, str]] = ..., guarantee: _Optional[_Union[Guarantee, str]] = ..., usage: _Optional[_Union[Usage, _Mapping]] = ..., speculation: _Optional[_Union[SpeculationStats, _Mapping]] = ..., receipt: _Optional[_Union[Receipt, _Mapping]] = ..., other_choices: _Optional[_Iterable[_Union[GenerateResponse, _Mapping]]] = ...) -> None: ...

class Echo(_message.Message):
    __slots__ = ("text", "token_ids", "logprobs")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    text: str
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    logprobs: _containers.RepeatedCompositeFieldContainer[Logprob]
    def __init__(self, text: _Optional[str] = ..., token_ids: _Optional[_Iterable[int]] = ..., logprobs: _Optional[_Iterable[_Union[Logprob, _Mapping]]] = ...) -> None: ...

class Logprob(_message.Message):
    __slots__ = ("token_id", "piece", "logprob", "top")
    TOKEN_ID_FIELD_NUMBER: _ClassVar[int]
    PIECE_FIELD_NUMBER: _ClassVar[int]
    LOGPROB_FIELD_NUMBER: _ClassVar[int]
    TOP_FIELD_NUMBER: _ClassVar[int]
    token_id: int
    piece: bytes
    logprob: float
    top: _containers.RepeatedCompositeFieldContainer[Logprob]
    def __init__(self, token_id: _Optional[int] = ..., piece: _Optional[bytes] = ..., logprob: _Optional[float] = ..., top: _Optional[_Iterable[_Union[Logprob, _Mapping]]] = ...) -> None: ...

class Usage(_message.Message):
    __slots__ = ("prompt_tokens", "completion_tokens", "cached_tokens", "reasoning_tokens")
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    COMPLETION_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    REASONING_TOKENS_FIELD_NUMBER: _ClassVar[int]
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    reasoning_tokens: int
    def __init__(self, prompt_tokens: _Optional[int] = ..., completion_tokens: _Optional[int] = ..., cached_tokens: _Optional[int] = ..., reasoning_tokens: _Optional[int] = ...) -> None: ...

class SpeculationStats(_message.Message):
    __slots__ = ("target_passes", "drafted_tokens", "accepted_tokens", "relaxed_tokens", "unproposed_tokens", "ready_windows")
    TARGET_PASSES_FIELD_NUMBER: _ClassVar[int]
    DRAFTED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    RELAXED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    UNPROPOSED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    READY_WINDOWS_FIELD_NUMBER: _ClassVar[int]
    target_passes: int
    drafted_tokens: int
    accepted_tokens: int
    relaxed_tokens: int
    unproposed_tokens: int
    ready_windows: int
    def __init__(self, target_passes: _Optional[int] = ..., drafted_tokens: _Optional[int] = ..., accepted_tokens: _Optional[int] = ..., relaxed_tokens: _Optional[int] = ..., unproposed_tokens: _Optional[int] = ..., ready_windows: _Optional[int] = ...) -> None: ...

class Receipt(_message.Message):
    __slots__ = ("sampler_version", "target", "fingerprint", "tokenizer_digest", "prompt_ids", "sampling_defaults", "max_tokens", "date", "separate_reasoning", "served_model_name", "revision", "adapter", "signature", "public_key", "signed_at", "resumed_tokens", "http_route", "http_body_sha256", "request", "index", "text", "token_ids", "origins", "finish_reason", "message")
    SAMPLER_VERSION_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_DIGEST_FIELD_NUMBER: _ClassVar[int]
    PROMPT_IDS_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_DEFAULTS_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    DATE_FIELD_NUMBER: _ClassVar[int]
    SEPARATE_REASONING_FIELD_NUMBER: _ClassVar[int]
    SERVED_MODEL_NAME_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    PUBLIC_KEY_FIELD_NUMBER: _ClassVar[int]
    SIGNED_AT_FIELD_NUMBER: _ClassVar[int]
    RESUMED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    HTTP_ROUTE_FIELD_NUMBER: _ClassVar[int]
    HTTP_BODY_SHA256_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    ORIGINS_FIELD_NUMBER: _ClassVar[int]
    FINISH_REASON_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    sampler_version: int
    target: str
    fingerprint: str
    tokenizer_digest: str
    prompt_ids: _containers.RepeatedScalarFieldContainer[int]
    sampling_defaults: Sampling
    max_tokens: int
    date: str
    separate_reasoning: bool
    served_model_name: str
    revision: str
    adapter: str
    signature: bytes
    public_key: bytes
    signed_at: str
    resumed_tokens: int
    http_route: str
    http_body_sha256: str
    request: GenerateRequest
    index: int
    text: str
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    origins: _containers.RepeatedScalarFieldContainer[Origin]
    finish_reason: FinishReason
    message: ChatMessage
    def __init__(self, sampler_version: _Optional[int] = ..., target: _Optional[str] = ..., fingerprint: _Optional[str] = ..., tokenizer_digest: _Optional[str] = ..., prompt_ids: _Optional[_Iterable[int]] = ..., sampling_defaults: _Optional[_Union[Sampling, _Mapping]] = ..., max_tokens: _Optional[int] = ..., date: _Optional[str] = ..., separate_reasoning: _Optional[bool] = ..., served_model_name: _Optional[str] = ..., revision: _Optional[str] = ..., adapter: _Optional[str] = ..., signature: _Optional[bytes] = ..., public_key: _Optional[bytes] = ..., signed_at: _Optional[str] = ..., resumed_tokens: _Optional[int] = ..., http_route: _Optional[str] = ..., http_body_sha256: _Optional[str] = ..., request: _Optional[_Union[GenerateRequest, _Mapping]] = ..., index: _Optional[int] = ..., text: _Optional[str] = ..., token_ids: _Optional[_Iterable[int]] = ..., origins: _Optional[_Iterable[_Union[Origin, str]]] = ..., finish_reason: _Optional[_Union[FinishReason, str]] = ..., message: _Optional[_Union[ChatMessage, _Mapping]] = ...) -> None: ...

class AuditRequest(_message.Message):
    __slots__ = ("receipt", "tolerance", "cache_salt", "trusted_keys")
    RECEIPT_FIELD_NUMBER: _ClassVar[int]
    TOLERANCE_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    TRUSTED_KEYS_FIELD_NUMBER: _ClassVar[int]
    receipt: Receipt
    tolerance: float
    cache_salt: str
    trusted_keys: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, receipt: _Optional[_Union[Receipt, _Mapping]] = ..., tolerance: _Optional[float] = ..., cache_salt: _Optional[str] = ..., trusted_keys: _Optional[_Iterable[bytes]] = ...) -> None: ...

class AuditResponse(_message.Message):
    __slots__ = ("verdict", "reasons", "departures", "checked_tokens", "tolerance", "target", "fingerprint", "signed", "notes")
    VERDICT_FIELD_NUMBER: _ClassVar[int]
    REASONS_FIELD_NUMBER: _ClassVar[int]
    DEPARTURES_FIELD_NUMBER: _ClassVar[int]
    CHECKED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TOLERANCE_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    SIGNED_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    verdict: Verdict
    reasons: _containers.RepeatedScalarFieldContainer[str]
    departures: _containers.RepeatedCompositeFieldContainer[Departure]
    checked_tokens: int
    tolerance: float
    target: str
    fingerprint: str
    signed: Signed
    notes: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, verdict: _Optional[_Union[Verdict, str]] = ..., reasons: _Optional[_Iterable[str]] = ..., departures: _Optional[_Iterable[_Union[Departure, _Mapping]]] = ..., checked_tokens: _Optional[int] = ..., tolerance: _Optional[float] = ..., target: _Optional[str] = ..., fingerprint: _Optional[str] = ..., signed: _Optional[_Union[Signed, str]] = ..., notes: _Optional[_Iterable[str]] = ...) -> None: ...

class Departure(_message.Message):
    __slots__ = ("position", "token_id", "token_text", "pick_id", "pick_text", "margin", "error", "excuse")
    POSITION_FIELD_NUMBER: _ClassVar[int]
    TOKEN_ID_FIELD_NUMBER: _ClassVar[int]
    TOKEN_TEXT_FIELD_NUMBER: _ClassVar[int]
    PICK_ID_FIELD_NUMBER: _ClassVar[int]
    PICK_TEXT_FIELD_NUMBER: _ClassVar[int]
    MARGIN_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    EXCUSE_FIELD_NUMBER: _ClassVar[int]
    position: int
    token_id: int
    token_text: str
    pick_id: int
    pick_text: str
    margin: float
    error: float
    excuse: Excuse
    def __init__(self, position: _Optional[int] = ..., token_id: _Optional[int] = ..., token_text: _Optional[str] = ..., pick_id: _Optional[int] = ..., pick_text: _Optional[str] = ..., margin: _Optional[float] = ..., error: _Optional[float] = ..., excuse: _Optional[_Union[Excuse, str]] = ...) -> None: ...

class TokenizeRequest(_message.Message):
    __slots__ = ("prompt", "chat")
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    CHAT_FIELD_NUMBER: _ClassVar[int]
    prompt: str
    chat: Chat
    def __init__(self, prompt: _Optional[str] = ..., chat: _Optional[_Union[Chat, _Mapping]] = ...) -> None: ...

class TokenizeResponse(_message.Message):
    __slots__ = ("token_ids",)
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, token_ids: _Optional[_Iterable[int]] = ...) -> None: ...

class GetModelInfoRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetModelInfoResponse(_message.Message):
    __slots__ = ("target", "drafter", "vocab_size", "context_length", "fingerprint", "invariant", "device", "dtype", "kernels", "limits", "load", "served_model_name", "public_keys")
    TARGET_FIELD_NUMBER: _ClassVar[int]
    DRAFTER_FIELD_NUMBER: _ClassVar[int]
    VOCAB_SIZE_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_LENGTH_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    INVARIANT_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    KERNELS_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    SERVED_MODEL_NAME_FIELD_NUMBER: _ClassVar[int]
    PUBLIC_KEYS_FIELD_NUMBER: _ClassVar[int]
    target: str
    drafter: str
    vocab_size: int
    context_length: int
    fingerprint: str
    invariant: bool
    device: str
    dtype: str
    kernels: str
    limits: Limits
    load: Load
    served_model_name: str
    public_keys: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, target: _Optional[str] = ..., drafter: _Optional[str] = ..., vocab_size: _Optional[int] = ..., context_length: _Optional[int] = ..., fingerprint: _Optional[str] = ..., invariant: _Optional[bool] = ..., device: _Optional[str] = ..., dtype: _Optional[str] = ..., kernels: _Optional[str] = ..., limits: _Optional[_Union[Limits, _Mapping]] = ..., load: _Optional[_Union[Load, _Mapping]] = ..., served_model_name: _Optional[str] = ..., public_keys: _Optional[_Iterable[bytes]] = ...) -> None: ...

class Limits(_message.Message):
    __slots__ = ("max_message_bytes", "max_choices", "max_logprobs", "max_stop_strings", "max_stop_length", "max_draft_tokens", "default_max_tokens", "max_running", "max_queued", "allow_lossy")
    MAX_MESSAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_CHOICES_FIELD_NUMBER: _ClassVar[int]
    MAX_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    MAX_STOP_STRINGS_FIELD_NUMBER: _ClassVar[int]
    MAX_STOP_LENGTH_FIELD_NUMBER: _ClassVar[int]
    MAX_DRAFT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    DEFAULT_MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_RUNNING_FIELD_NUMBER: _ClassVar[int]
    MAX_QUEUED_FIELD_NUMBER: _ClassVar[int]
    ALLOW_LOSSY_FIELD_NUMBER: _ClassVar[int]
    max_message_bytes: int
    max_choices: int
    max_logprobs: int
    max_stop_strings: int
    max_stop_length: int
    max_draft_tokens: int
    default_max_tokens: int
    max_running: int
    max_queued: int
    allow_lossy: bool
    def __init__(self, max_message_bytes: _Optional[int] = ..., max_choices: _Optional[int] = ..., max_logprobs: _Optional[int] = ..., max_stop_strings: _Optional[int] = ..., max_stop_length: _Optional[int] = ..., max_draft_tokens: _Optional[int] = ..., default_max_tokens: _Optional[int] = ..., max_running: _Optional[int] = ..., max_queued: _Optional[int] = ..., allow_lossy: _Optional[bool] = ...) -> None: ...

class Load(_message.Message):
    __slots__ = ("running", "queued", "open_requests", "target_pages_used", "target_pages", "drafter_pages_used", "target_restarts", "drafter_restarts", "drafter_ready")
    RUNNING_FIELD_NUMBER: _ClassVar[int]
    QUEUED_FIELD_NUMBER: _ClassVar[int]
    OPEN_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    TARGET_PAGES_USED_FIELD_NUMBER: _ClassVar[int]
    TARGET_PAGES_FIELD_NUMBER: _ClassVar[int]
    DRAFTER_PAGES_USED_FIELD_NUMBER: _ClassVar[int]
    TARGET_RESTARTS_FIELD_NUMBER: _ClassVar[int]
    DRAFTER_RESTARTS_FIELD_NUMBER: _ClassVar[int]
    DRAFTER_READY_FIELD_NUMBER: _ClassVar[int]
    running: int
    queued: int
    open_requests: int
    target_pages_used: int
    target_pages: int
    drafter_pages_used: int
    target_restarts: int
    drafter_restarts: int
    drafter_ready: bool
    def __init__(self, running: _Optional[int] = ..., queued: _Optional[int] = ..., open_requests: _Optional[int] = ..., target_pages_used: _Optional[int] = ..., target_pages: _Optional[int] = ..., drafter_pages_used: _Optional[int] = ..., target_restarts: _Optional[int] = ..., drafter_restarts: _Optional[int] = ..., drafter_ready: _Optional[bool] = ...) -> None: ...
