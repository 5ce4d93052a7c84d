"""Serves the canary from a real server, and runs the suite on it against its baseline."""

import argparse
import os
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

import results
from kvconform.canary.families import FAMILIES
from kvconform.canary.files import write_canary
from loopback import HOST, log_of, server

FOLDER = results.BACKENDS / "servers"

_OFFLINE = {
    "DO_NOT_TRACK": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_UPDATE_CHECK": "1",
    "HF_HUB_OFFLINE": "1",
    # The suite and the server's own frontend need a core too.
    "OMP_NUM_THREADS": "1",
}
_SMALL = {"context": "512", "pool": "1024"}
"""Most of the servers are slow on a CPU, so they get short requests and a small pool."""
_WITHOUT_ABORTS = _SMALL | {"aborts": "no"}
"""For a server with a bug that aborts meet only now and then, which a baseline cannot list."""


@dataclass(frozen=True)
class Setting:
    family: str
    arguments: str = ""
    options: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Program:
    """How to start a server. Its command runs in a folder that has the model in `canary/`."""

    command: str
    settings: Mapping[str, Setting]
    variables: Mapping[str, str] = field(default_factory=dict)
    options: Mapping[str, str] = field(default_factory=dict)
    is_restarted: bool = False
    """Whether the server is started again after a crash, so that the later cases can run."""
    after_start: str = ""
    """A shell command to run once the server listens."""


def _ollama(*families: str) -> Program:
    return Program(
        "ollama serve",
        {family: Setting(family) for family in families},
        {
            "OLLAMA_HOST": f"{HOST}:{{port}}",
            "OLLAMA_NO_CLOUD": "1",
            "OLLAMA_NUM_PARALLEL": "1",
        },
        _WITHOUT_ABORTS,
        after_start="echo PARAMETER num_thread 1 >>canary/Modelfile"
        " && ollama create canary -f canary/Modelfile",
    )


_LLAMA_ADAPTERS = "--lora canary/lora-1/adapter.gguf,canary/lora-2/adapter.gguf"
_VLLM_ADAPTERS = (
    "--enable-lora --max-loras 2 --lora-modules lora-1=canary/lora-1 lora-2=canary/lora-2"
)
_OFFLOADING = (
    '{"kv_connector": "OffloadingConnector", "kv_role": "kv_both",'
    ' "kv_connector_extra_config": {"cpu_bytes_to_use": 100000000}}'
)

PROGRAMS = {
    "llama-server": Program(
        f"llama-server --offline --no-webui --host {HOST} --port {{port}} -m canary/model.gguf"
        " --threads 1",
        {
            "llama": Setting("llama"),
            # The prompt cache in host memory mixes adapters up, which fails cases at random.
            "lora": Setting("llama", f"{_LLAMA_ADAPTERS} --cache-ram 0", _SMALL),
            "gemma3": Setting("gemma3", options=_SMALL),
            "lfm2": Setting("lfm2", options=_WITHOUT_ABORTS),
            "mamba": Setting("mamba", options=_WITHOUT_ABORTS),
        },
        {"GGML_NO_BACKTRACE": "1"},
        is_restarted=True,
    ),
    "ollama-0.24.0": _ollama("llama", "gemma3"),
    "ollama-0.6.3": _ollama("gemma3"),
    "ollama-0.6.4": _ollama("gemma3"),
    "mlx-lm": Program(
        f"python -m mlx_lm.server --host {HOST} --port {{port}} --model canary",
        {"llama": Setting("llama")},
        {"MLX_DISABLE_COMPILE": "1"},
        _SMALL | {"model": "default_model"},
    ),
    "transformers": Program(
        f"transformers serve canary --host {HOST} --port {{port}} --device cpu"
        " --continuous-batching --cb-block-size 16 --cb-num-blocks 64",
        {"llama": Setting("llama")},
        options=_SMALL | {"model": "canary"},
    ),
    "vllm": Program(
        f"python {shlex.quote(str(FOLDER / '_vllm_on_cpu.py'))} serve canary --host {HOST}"
        " --port {port} --enforce-eager -cc.custom_ops '[\"none\"]' --dtype bfloat16"
        " --block-size 16 --max-model-len 512 --max-num-batched-tokens 200 --max-num-seqs 16"
        " --kv-cache-memory-bytes 64M --enable-prompt-tokens-details",
        {
            "llama": Setting("llama", f"--num-gpu-blocks-override 65 {_VLLM_ADAPTERS}"),
            "gemma3": Setting("gemma3", "--num-gpu-blocks-override 200"),
            "offloading": Setting(
                "llama", f"--num-gpu-blocks-override 65 --kv-transfer-config '{_OFFLOADING}'"
            ),
        },
        {
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
            "VLLM_HOST_IP": HOST,
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_TARGET_DEVICE": "cpu",
        },
        _SMALL
        | {
            "note": "Torch stands in for vLLM's kernels for attention, the cache write, the slot "
            "mapping and sampling. With a connector, memmove stands in for `swap_blocks_batch`."
        },
    ),
    "sglang": Program(
        f"python {shlex.quote(str(FOLDER / '_sglang_on_cpu.py'))} --model-path canary"
        f" --host {HOST} --port {{port}} --device cpu --dtype bfloat16"
        " --attention-backend torch_native --sampling-backend pytorch --grammar-backend none"
        " --context-length 512 --max-total-tokens 1024 --chunked-prefill-size 200"
        " --enable-cache-report --skip-server-warmup --sleep-on-idle",
        {"llama": Setting("llama")},
        {"SGLANG_HOST_IP": HOST, "SGLANG_USE_CPU_ENGINE": "1"},
        _SMALL
        | {"note": "`sgl_kernel` is absent. SGLang's own torch code runs in place of its kernels."},
    ),
}


@contextmanager
def serving(program: Program, setting: Setting, programs: Path, folder: str) -> Iterator[int]:
    write_canary(Path(folder, "canary"), FAMILIES[setting.family], "float32")
    # With a home of its own, the server neither reads the user's models nor writes among them.
    path = f"{programs}{os.pathsep}{os.environ['PATH']}"
    variables = {**_OFFLINE, **program.variables, "HOME": folder, "PATH": path}
    line = f"{program.command} {setting.arguments}"
    if program.is_restarted:
        line = f"while :; do {line}; done"
    with server(["sh", "-c", line], folder, variables) as port:
        if program.after_start:
            own = {name: value.format(port=port) for name, value in program.variables.items()}
            environment = os.environ | variables | own
            command = ["sh", "-c", program.after_start]
            subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True)
        yield port


def gate(name: str, setting_name: str, programs: Path, seeds: int, arguments: list[str]) -> int:
    program = PROGRAMS[name]
    setting = program.settings[setting_name]
    baseline = FOLDER / f"{name}-{setting_name}.json"
    is_updating = "--update-baseline" in arguments
    print(f"\n{name}, {setting_name}", flush=True)
    with TemporaryDirectory() as folder, serving(program, setting, programs, folder) as port:
        options = {**program.options, **setting.options}
        command = [sys.executable, "-m", "kvconform", "run", f"--impl=http://{HOST}:{port}"]
        command += [f"--impl-option={key}={value}" for key, value in options.items()]
        if is_updating:
            command.append(f"--report={folder}/report")
        command += arguments
        if seeds:
            status = max(subprocess.call([*command, f"--seed={n + 1}"]) for n in range(seeds))
        else:
            status = subprocess.call([*command, f"--baseline={baseline}"])
        if is_updating and not status:
            results.record(baseline, Path(folder, "report"))
        if status or is_updating:
            kept = shutil.copy(log_of(folder, port), programs.parent / f"{setting_name}.log")
            print(f"The server's log is {kept}.")
    return status


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="Other arguments, as --flag=VALUE, go to `kvconform run`.",
        allow_abbrev=False,
    )
    parser.add_argument("name", choices=PROGRAMS)
    parser.add_argument("programs", type=Path, help="the folder that has the server's programs")
    parser.add_argument("--setting", action="append", help="only this one, such as gemma3")
    parser.add_argument("--seeds", type=int, default=0, help="this many runs, with no baseline")
    given, arguments = parser.parse_known_args()
    known = PROGRAMS[given.name].settings
    if unknown := set(given.setting or ()) - known.keys():
        parser.error(f"{given.name} has no setting {min(unknown)!r}. There is: {', '.join(known)}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the server is stopped.
    programs = given.programs.resolve()
    settings = given.setting or known
    return max(gate(given.name, each, programs, given.seeds, arguments) for each in settings)


if __name__ == "__main__":
    sys.exit(main())
