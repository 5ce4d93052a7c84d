"""`kvconform canary`."""

import shlex
from enum import Enum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo

from kvconform.cli.guard import guard, refuse


class FamilyName(str, Enum):
    LLAMA = "llama"
    GEMMA3 = "gemma3"
    LFM2 = "lfm2"
    MAMBA = "mamba"


class Dtype(str, Enum):
    FLOAT32 = "float32"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"


_FAMILY_HELP = "llama has full attention, gemma3 has windows, and lfm2 and mamba have a state."


@guard()
def canary(
    folder: Annotated[Path, Argument(metavar="DIR", help="Where to write the model.")],
    family: Annotated[FamilyName, Option(help=_FAMILY_HELP)] = FamilyName.LLAMA,
    dtype: Annotated[Dtype, Option(help="That of the weights.")] = Dtype.FLOAT32,
) -> None:
    """Write the small model that a server must serve for `run --impl=URL`."""
    from kvconform.canary.families import FAMILIES
    from kvconform.canary.files import FolderError, write_canary

    try:
        write_canary(folder, FAMILIES[family.value], dtype.value)
    except FolderError as error:
        refuse(error)
    echo(f"Wrote the {family.value} canary in {folder}, as safetensors and as model.gguf.")
    model = shlex.quote(str(folder / "model.gguf"))
    echo(f"Next, serve it, for example with: llama-server -m {model}")
    echo("Once the server is ready, test its address: kvconform run --impl=http://127.0.0.1:8080")
