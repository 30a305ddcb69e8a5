"""The server's settings. Each field is also a flag of `foredraft serve`, with its description as the help."""

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator, model_validator

from foredraft.cluster.limits import MAX_CHOICES
from foredraft.cluster.origins import read_origins
from foredraft.cluster.setting_errors import SettingError, explain
from foredraft.cluster.tls import Certificate
from foredraft.text.configs.drafters import MTP_DRAFTER
from foredraft.text.repositories.names import (
    at_revision,
    is_gguf,
    is_local,
    split_adapter,
    split_revision,
    split_tag,
    with_adapter,
)

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
DEFAULT_DRAFTER = "HuggingFaceTB/SmolLM2-135M-Instruct"
NO_DRAFTER = "none"
LOOKUP_DRAFTER = "ngram"

ALIASES = {"max_model_len": "context_length"}  # Other servers' names for our settings.

_REVISION = re.compile(r"(?!.*\.\.)\w[\w./+-]*")
_PORTS = ("grpc_port", "http_port", "metrics_port")
_SCALING = ("scale_at_requests", "scale_at_kv_share", "scale_up_seconds", "scale_down_seconds")
CLUSTER_SETTINGS = ("min_replicas", "max_replicas", *_SCALING, "surge_percent")
# A plain value of a node's label. Ray would read others, such as "!L4", as expressions.
_LABEL_VALUE = re.compile(r"[A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?", re.ASCII)


class Config(BaseModel):
    """A server's settings. However it is made, a wrong one raises `SettingError`."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    target: str = Field(
        DEFAULT_TARGET,
        description="the model that decides the text: a hub name, a folder, a GGUF file or org/repo:Q4_K_M",
    )
    drafter: str = Field(
        DEFAULT_DRAFTER,
        description="what guesses ahead: a model, 'mtp' for the target's own head, 'none', "
        "or 'ngram', the default for any other target",
    )
    revision: str | None = Field(None, description="the target's branch, tag or commit on the hub (default: main)")
    drafter_revision: str | None = Field(None, description="the same for the drafter")
    lora: str | None = Field(
        None, min_length=1, description="a LoRA adapter to merge into the target as it loads: a folder or a hub name"
    )
    chat_template: str | None = Field(
        None, min_length=1, description="a Jinja template in place of the target's own: a file, or the text itself"
    )
    served_model_name: str | None = Field(
        None, min_length=1, description="the name that replies and /v1/models give the target (default: its own)"
    )
    host: str = Field("127.0.0.1", description="the address to listen on")
    grpc_port: int = Field(9000, ge=1, le=65535, description="the gRPC port")
    http_port: int = Field(8000, ge=1, le=65535, description="the HTTP port")
    metrics_port: int | None = Field(
        None, ge=1, le=65535, description="the port for Prometheus to scrape (default: no metrics)"
    )
    tls_cert_file: str | None = Field(
        None, min_length=1, description="speak TLS, with the certificates in this PEM file"
    )
    tls_key_file: str | None = Field(None, min_length=1, description="the PEM file with that certificate's key")
    cors_origins: tuple[str, ...] = Field(
        (),
        description="the origins whose pages may call the HTTP API from a browser, such as https://app.example.com; "
        "between commas, or with the flag repeated",
    )

    device: Literal["auto", "cpu", "cuda"] = Field(
        "auto", description="where both models run; 'auto' takes GPUs if the cluster has any"
    )
    kernels: Literal["invariant", "bfloat16", "vendor"] = Field(
        "invariant",
        description="'bfloat16' is invariant too, and faster on some CPUs, but rounds activations as a GPU does; "
        "'vendor' takes torch's own kernels, and then replies promise only the distribution",
    )
    allow_fallback: bool = Field(
        True, description="if the target's tuned kernels fail their check, warn and take torch's rather than exit"
    )
    tensor_parallel: int = Field(1, ge=1, le=64, description="how many GPUs, or CPU processes, share the target")
    share_gpu: bool = Field(False, description="put the drafter on the target's GPU, even if another is free")
    one_node: bool = Field(False, description="keep all actors of a replica on one node")
    target_gpu_type: str | None = Field(None, description="Ray's name for the target's kind of GPU, such as H100")
    drafter_gpu_type: str | None = Field(None, description="Ray's name for the drafter's kind of GPU, such as L4")
    placement_seconds: float = Field(
        30.0, ge=0, description="how long a replica waits for GPUs that the cluster does not have yet"
    )
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        "auto", description="the type of the target's weights; 'auto' keeps the checkpoint's and rounds nothing"
    )
    quantization: Literal["none", "int8", "int4"] = Field(
        "none", description="round an unquantised target's matrices to so many bits as it loads"
    )
    kv_cache_dtype: Literal["auto", "float32", "float16"] = Field(
        "auto", description="the type of the target's KV cache on a CPU; 'auto' is float16 only for quantised weights"
    )
    context_length: int | None = Field(
        None, ge=32, description="the most tokens of a request; it also picks longrope's factors (default: the model's)"
    )
    target_threads: int | None = Field(
        None, ge=1, description="CPU threads of each rank of the target (default: from the cores)"
    )
    drafter_threads: int | None = Field(None, ge=1, description="CPU threads of the drafter (default: from the cores)")
    kv_cache_tokens: int | None = Field(
        None, ge=32, description="how many tokens the target's KV cache holds (default: from free memory)"
    )

    max_running: int = Field(64, ge=1, description="how many requests decode at once")
    max_queued: int = Field(1024, ge=0, description="how many more may wait; beyond that they are refused")
    default_max_tokens: int = Field(1024, ge=1, description="max_tokens for a request that gives none")
    separate_reasoning: bool = Field(
        False, description="give a chat's thought as reasoning_content, unless the request says otherwise"
    )
    api_keys_file: str | None = Field(
        None, min_length=1, description="a YAML file of tenants, each with a key and its limits, which each node needs"
    )
    signing_key_file: str | None = Field(
        None,
        min_length=1,
        description="sign receipts with the first Ed25519 key in this PEM file, which each node needs",
    )
    allow_lossy: bool = Field(True, description="let requests ask for the top_k and margin rules")
    stall_seconds: float = Field(60.0, gt=0, description="an actor whose loop is stuck for this long is restarted")
    drain_seconds: float = Field(60.0, ge=0, description="how long open requests may run on when their replica stops")

    min_replicas: int = Field(1, ge=1, description="the fewest replicas on a cluster, each with a target and a drafter")
    max_replicas: int | None = Field(None, ge=1, description="autoscale up to this many (default: no autoscaling)")
    scale_at_requests: int | None = Field(
        None, ge=1, description="add a replica above this many open requests for each (default: half of max_running)"
    )
    scale_at_kv_share: float = Field(0.8, gt=0, le=1, description="add a replica above this share of KV cache in use")
    scale_up_seconds: float = Field(30.0, ge=0, description="how long the load must stay high before one is added")
    scale_down_seconds: float = Field(600.0, ge=0, description="how long it must stay low before one is removed")
    surge_percent: int = Field(
        25, ge=0, le=100, description="extra replicas during an update; 0 stops old ones first, to free their hardware"
    )

    @field_validator("target", "drafter")
    @classmethod
    def _normalize_model(cls, model: str) -> str:
        """Put 'none', 'ngram' and 'mtp' in lower case, and expand a ~, since the actors have another home folder."""
        if model.lower() == MTP_DRAFTER and Path(model, "config.json").is_file():  # In 0.1.0 it could only be a folder.
            return f"./{model}"
        if model.lower() in (NO_DRAFTER, LOOKUP_DRAFTER, MTP_DRAFTER):
            return model.lower()
        return os.path.expanduser(model)  # noqa: PTH111

    @field_validator("lora")
    @classmethod
    def _expand_home(cls, adapter: str | None) -> str | None:
        return adapter and os.path.expanduser(adapter)  # noqa: PTH111

    @field_validator("revision", "drafter_revision", mode="before")
    @classmethod
    def _check_revision(cls, revision: object, field: ValidationInfo) -> object:
        if isinstance(revision, int | float):  # YAML has read 1.10 as 1.1, or 0123 as 83.
            raise SettingError(str(field.field_name), f"is the number {revision}: put it in quotes")
        if isinstance(revision, str) and not _REVISION.fullmatch(revision):
            raise SettingError(str(field.field_name), f"is {revision!r}, which is no branch, tag or commit")
        return revision

    @field_validator("chat_template")
    @classmethod
    def _read_template(cls, given: str | None) -> str | None:
        """Keep the text and not a file's name, since replicas may run on other nodes."""
        if given is None:
            return None
        from foredraft.cluster.chat_template import read_template  # Jinja would slow every `--help`.

        return read_template(given)

    @field_validator("cors_origins", mode="before")
    @classmethod
    def _read_origins(cls, given: object) -> tuple[str, ...]:
        return read_origins(given)

    @field_validator("api_keys_file", "signing_key_file", "tls_cert_file", "tls_key_file")
    @classmethod
    def _make_absolute(cls, path: str | None) -> str | None:
        """Make a path absolute, since a replica has another working folder and another home."""
        return path and os.path.abspath(os.path.expanduser(path))  # noqa: PTH100, PTH111

    @model_validator(mode="wrap")
    @classmethod
    def _validate(cls, settings: Any, validate_fields: Callable[[Any], Self]) -> Self:
        """Check each field and then the fields together, and raise the first fault as a `SettingError`."""
        if isinstance(settings, dict):
            settings = cls._prepared(settings)
        try:
            config = validate_fields(settings)
        except ValidationError as invalid:
            raise explain(invalid, cls.model_fields) from None
        config._check_sources()
        config._check_kernels()
        config._check_ports()
        config._check_tls()
        config._check_gpus()
        config._check_replicas()
        return config

    @classmethod
    def _prepared(cls, given: dict[Any, Any]) -> dict[str, Any]:
        """The settings as pydantic is to see them. A name may have hyphens, as its flag does."""
        settings = {str(name).replace("-", "_"): value for name, value in given.items()}
        for alias, name in ALIASES.items():
            if alias in settings:
                if name in settings:
                    raise SettingError(alias, f"is another name for {name}, which is set too")
                settings[name] = settings.pop(alias)
        for name, field in cls.model_fields.items():  # Pydantic would take YAML's yes for 1.
            if isinstance(settings.get(name), bool) and field.annotation is not bool:
                raise SettingError(name, f"is {settings[name]}, but it is not a switch")
        if settings.get("target", DEFAULT_TARGET) != DEFAULT_TARGET:  # The default drafter may not suit it.
            settings.setdefault("drafter", LOOKUP_DRAFTER)
        return settings

    def _check_sources(self) -> None:
        """Refuse a revision or an adapter that its model cannot have."""
        if self.lora and split_adapter(self.target)[1] is not None:
            raise SettingError("lora", "is set, but the target's name has an adapter already")
        if self.drafter_revision and not self.draft_model:
            raise SettingError("drafter_revision", f"is set, but the drafter {self.drafter!r} is no model")
        if self.drafter_revision and self.drafter == MTP_DRAFTER:
            raise SettingError("drafter_revision", "is set, but the drafter 'mtp' is a part of the target's files")
        for setting, name in (("revision", self.target), ("drafter_revision", self.drafter)):
            if getattr(self, setting) is None:
                continue
            model, _ = split_adapter(name)
            place, tag = split_tag(model)
            if is_local(model) or place.startswith(("/", ".")) or (is_gguf(model) and not tag):
                raise SettingError(setting, f"is set, but {model} is a path, and only a model on the hub has revisions")
            if split_revision(place)[1]:
                raise SettingError(setting, f"is set, but the name {model} has a revision already")

    def _check_kernels(self) -> None:
        if self.kernels == "bfloat16" and self.dtype not in ("auto", "bfloat16"):
            raise SettingError("kernels", f"is 'bfloat16', but dtype is {self.dtype!r}")
        if self.kernels == "bfloat16" and self.quantization != "none":
            raise SettingError("kernels", f"is 'bfloat16', but quantization is {self.quantization!r}")

    def _check_ports(self) -> None:
        """Refuse two equal ports, blaming one that was given rather than one at its default."""
        defaults_first = sorted(_PORTS, key=lambda name: name in self.model_fields_set)
        names_by_port: dict[int, str] = {}
        for name in defaults_first:
            port = getattr(self, name)
            if port in names_by_port:
                raise SettingError(name, f"is {port}, but so is {names_by_port[port]}")
            if port is not None:
                names_by_port[port] = name

    def _check_tls(self) -> None:
        for given, other in ("tls_cert_file", "tls_key_file"), ("tls_key_file", "tls_cert_file"):
            if getattr(self, given) and not getattr(self, other):
                raise SettingError(given, f"is set, but {other} is not")

    def _check_gpus(self) -> None:
        """Refuse what no cluster could honour."""
        if self.device == "cpu" and (name := self.first_changed(("share_gpu", "target_gpu_type", "drafter_gpu_type"))):
            raise SettingError(name, "is set, but the device is cpu")
        for name in ("target_gpu_type", "drafter_gpu_type"):
            if (kind := getattr(self, name)) is not None and not _LABEL_VALUE.fullmatch(kind):
                raise SettingError(name, f"is {kind!r}, but Ray names a type like H100 or GeForce-RTX-4090")
        if not self.drafter_gpu_type:
            return
        if not self.draft_model:
            raise SettingError("drafter_gpu_type", f"is set, but the drafter {self.drafter!r} uses no GPU")
        if self.share_gpu:
            raise SettingError("drafter_gpu_type", "is set, but share_gpu puts the drafter on the target's GPU")
        if self.one_node and self.target_gpu_type not in (None, self.drafter_gpu_type):
            raise SettingError("one_node", "is set, but the two types of GPU differ, and a node has one type")

    def _check_replicas(self) -> None:
        if self.max_replicas is not None and self.max_replicas < self.min_replicas:
            problem = f"is {self.max_replicas}, but it cannot be below min_replicas; the nearest is {self.min_replicas}"
            raise SettingError("max_replicas", problem)
        if not self.autoscales and (name := self.first_changed(_SCALING)):
            raise SettingError(name, "is set, but nothing scales unless max_replicas is above min_replicas")
        if self.scale_at_requests is not None and self.scale_at_requests >= self.capacity:
            problem = f"is {self.scale_at_requests}, but max_running and max_queued never let a replica go above that"
            raise SettingError("scale_at_requests", problem)

    def first_changed(self, names: Iterable[str]) -> str | None:
        """The first of these settings that is not at its default."""
        return next((name for name in names if getattr(self, name) != Config.model_fields[name].default), None)

    def with_full_names(self) -> Self:
        """The settings for whoever fetches or loads: the revisions and the adapter are part of the models' names."""
        base, adapter = split_adapter(self.target)
        target = with_adapter(at_revision(base, self.revision), self.lora or adapter)
        names = {"target": target, "drafter": at_revision(self.drafter, self.drafter_revision)}
        return self.model_copy(update=names | {"revision": None, "drafter_revision": None, "lora": None})

    @property
    def model_name(self) -> str:
        """What callers know the target as."""
        return self.served_model_name or self.target

    @property
    def certificate(self) -> Certificate | None:
        return Certificate(self.tls_cert_file, self.tls_key_file) if self.tls_cert_file and self.tls_key_file else None

    @property
    def capacity(self) -> int:
        """How many requests a replica takes before it refuses one."""
        return self.max_running + self.max_queued

    @property
    def max_choices(self) -> int:
        return min(MAX_CHOICES, self.capacity)

    @property
    def autoscales(self) -> bool:
        return self.max_replicas is not None and self.max_replicas > self.min_replicas

    @property
    def draft_model(self) -> str | None:
        """The drafter's name if it is a model or the target's head, and None for lookup or no drafter."""
        return None if self.drafter in (NO_DRAFTER, LOOKUP_DRAFTER) else self.drafter
