"""SGLang's server from the ordinary wheel, on a CPU, without the packages that it does not call."""

import os
import sys
from pathlib import Path

import torch

from kvconform.adapters.stand_ins import stand_in_for_torchvision, stand_in_if_missing

_UNUSED = "datasets easydict openai_harmony sgl_kernel timm torchaudio"

# SGLang's own processes import this file too.
stand_in_for_torchvision()
for package in _UNUSED.split():
    stand_in_if_missing(package)
torch.compiler.set_stance("force_eager")  # Or the first request waits for a C++ compiler.

if __name__ == "__main__":
    from sglang.launch_server import prepare_server_args, run_server

    # By default torch.distributed would listen on every interface.
    os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = (Path.cwd() / "rendezvous").as_uri()
    run_server(prepare_server_args(sys.argv[1:]))
