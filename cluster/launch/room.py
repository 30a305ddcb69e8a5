"""Whether this machine has room for models that it has yet to download.

Only what surely cannot work is refused: the weights alone are held against all of the memory, free or not.
"""

import logging
import shutil
import subprocess
from importlib.metadata import version
from pathlib import Path

from huggingface_hub import constants

from foredraft.cluster.config import Config
from foredraft.decoding.errors import StartupError
from foredraft.text.host_memory import host_memory
from foredraft.text.hub import pending_download, stored_bits

_BITS = {"float32": 32, "bfloat16": 16, "float16": 16, "int8": 8, "int4": 4}
_ASK_FOR_MEBIBYTES = ("nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits")

logger = logging.getLogger(__name__)


def check_room(config: Config) -> dict[str, int]:
    """Refuse models that the memory or the disk cannot hold. Return the bytes to download, for each that has any."""
    downloads = {name: pending_download(name) for name in filter(None, (config.target, config.draft_model))}
    if weight_bytes := downloads[config.target].weight_bytes:
        _check_memory(config, weight_bytes)
    absent = {name: download.absent_bytes for name, download in downloads.items() if download.absent_bytes}
    if absent:
        _check_disk(sum(absent.values()))
    return absent


def gigabytes(size: float) -> str:
    return f"{size / 1e9:.1f} GB"


def _check_memory(config: Config, weight_bytes: int) -> None:
    bits = stored_bits(config.target)
    loaded_bits = _BITS.get(config.quantization) or _BITS.get(config.dtype)
    needed = weight_bytes * loaded_bits / bits if bits and loaded_bits else weight_bytes
    needs = f"{config.target} needs about {gigabytes(needed)} of memory for its weights"
    cures = "a smaller model"
    if bits and config.quantization != "int4":
        cures += ", a quantised copy or --quantization int4"
    host, gpus = host_memory().total, sum(_gpu_bytes(config))
    if needed <= (gpus or host):
        return
    if not gpus:
        raise StartupError(f"{needs}, and this machine has {gigabytes(host)}, so it was not downloaded: try {cures}")
    shortage = f"{needs}, and the GPUs that it would take have {gigabytes(gpus)}"
    if config.device == "cuda" or needed > host:
        raise StartupError(f"{shortage}, so it was not downloaded: try --tensor-parallel, {cures}")
    # The GPUs may be hidden from this process, or their driver too old. Then the target runs on the CPU.
    logger.warning("warning: %s; it fits only with --device cpu", shortage)


def _check_disk(absent_bytes: int) -> None:
    cache = Path(constants.HF_HUB_CACHE).absolute()
    free = shutil.disk_usage(next(folder for folder in (cache, *cache.parents) if folder.exists())).free
    if absent_bytes > free:
        problem = f"the download takes {gigabytes(absent_bytes)}, and {cache} has {gigabytes(free)} free"
        raise StartupError(f"{problem}: make room, or set HF_HUB_CACHE to a folder on another disk")


def _gpu_bytes(config: Config) -> list[int]:
    """The memory of the largest GPUs that the target could take. Empty if it runs on the CPU."""
    if config.device == "cpu" or version("torch").endswith("+cpu"):
        return []
    try:
        answer = subprocess.run(_ASK_FOR_MEBIBYTES, capture_output=True, check=True, timeout=30).stdout
        return sorted((int(size) << 20 for size in answer.splitlines()), reverse=True)[: config.tensor_parallel]
    except (OSError, subprocess.SubprocessError, ValueError):  # No driver, or a GPU that uses the host's memory.
        return []
