"""Writes all files of one canary into a folder."""

from pathlib import Path
from tempfile import TemporaryDirectory

from kvconform.canary import gguf_files, huggingface
from kvconform.canary.families import Family
from kvconform.canary.tables import ADAPTERS
from kvconform.canary.weights import model_weights

_MODELFILE = """\
# For `ollama create canary`. It also marks this folder as one that `kvconform canary` wrote.
FROM ./model.gguf
TEMPLATE "{{ .Prompt }}"
PARAMETER repeat_penalty 1
"""


class FolderError(Exception):
    """The canary cannot be written there."""


def write_canary(folder: Path, family: Family, dtype: str) -> None:
    """Write the canary. Replace an earlier one, but refuse to overwrite another model's files."""
    if folder.exists() and not folder.is_dir():
        raise FolderError(f"{folder} is a file. Name a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    # A server may have the old files mapped, so they are replaced and never rewritten.
    with TemporaryDirectory(dir=folder) as name:
        staging = Path(name)
        _write(staging, family, dtype)
        files = sorted(path.relative_to(staging) for path in staging.rglob("*") if path.is_file())
        taken = [file for file in files if (folder / file).exists()]
        if taken and not _has_a_canary(folder):
            raise FolderError(f"{folder / taken[0]} is not a canary's. Name another folder.")
        for file in files:
            (folder / file).parent.mkdir(exist_ok=True)
            (staging / file).replace(folder / file)


def _has_a_canary(folder: Path) -> bool:
    marker = folder / "Modelfile"
    return marker.is_file() and b"`kvconform canary` wrote" in marker.read_bytes()


def _write(folder: Path, family: Family, dtype: str) -> None:
    weights = model_weights(family)
    (folder / "Modelfile").write_bytes(_MODELFILE.encode())
    huggingface.write_model(folder, family, weights, dtype)
    gguf_files.write_model(folder / "model.gguf", family, weights, dtype)
    for adapter in ADAPTERS:
        own = folder / f"lora-{adapter}"
        own.mkdir()
        huggingface.write_adapter(own, family, adapter, dtype)
        gguf_files.write_adapter(own / "adapter.gguf", family, adapter)
