"""The project's tasks. `nox --list` names them, and docs/running.md describes them."""

import contextlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path
from typing import Any

import nox
from nox.command import CommandFailed

# nox does not put this file's folder on the path.
sys.path.append(str(Path(__file__).resolve().parent / "tools"))
from environments import ROOT, Environment, project_environment

# nox's own environments are made from the interpreter that runs nox. Ours have to match the
# caller's, which differs when nox was installed as a tool, and sessions share them.
nox.options.default_venv_backend = "none"
nox.options.sessions = ["lint", "tests", "conformance"]

NO_VERDICT = 2


@dataclass(frozen=True)
class Engine:
    """The content of an `engine.toml`, which backends/README.md describes."""

    folder: Path
    package: str
    version: str
    dependencies: str = ""
    bare: str = ""
    arguments: str = ""
    server: dict[str, str] | None = None
    options: dict[str, str] = field(default_factory=dict)
    releases: dict[str, dict[str, Any]] = field(default_factory=dict)


ENGINES = {
    file.parent.name: Engine(file.parent, **nox.project.load_toml(file))
    for file in sorted(ROOT.glob("backends/*/engine.toml"))
}
CONNECTOR_DEPENDENCIES = """
    aiofile aiofiles blake3 cryptography httpx ninja numba nvtx opentelemetry-api opentelemetry-sdk
    opentelemetry-exporter-prometheus redis setproctitle sortedcontainers uvicorn
"""
LMCACHE = "lmcache==0.5.7.post1"
VLLM_FOR_LMCACHE = "vllm==0.33.0"
"""From vLLM 0.35.0 on, neither LMCache's connector nor vLLM's copy of it can be imported."""
NO_USAGE_REPORTS = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}

SERVERS_FROM_CONDA = {
    "llama-server": "llama.cpp=9222=cpu*",
    "ollama-0.24.0": "ollama=0.24.0=cpu*",
    "ollama-0.6.3": "ollama=0.6.3=cpu*",
    "ollama-0.6.4": "ollama=0.6.4=cpu*",
}

EXAMPLES = {
    "exllamav3": "tokenizers safetensors pillow marisa_trie llguidance triton==3.9.0",
    "minisglang": "transformers==5.19.0 msgpack pyzmq",
    "nanovllm": "transformers==5.19.0 xxhash",
}
"""What the engine of each adapter in `examples/NAME/` needs on the CPU."""


@nox.session
def conformance(session: nox.Session) -> None:
    """Run the suite: `nox -s conformance -- ARGS` is `kvconform run ARGS`."""
    try:
        python = project_environment(session).python
    except (CommandFailed, subprocess.CalledProcessError, OSError) as error:
        session.warn(f"No verdict: the suite could not be installed ({error}).")
        raise SystemExit(NO_VERDICT) from error

    folder = Path(session.invoked_from).resolve()
    elsewhere = [] if folder == ROOT else ["-f", str(ROOT / "noxfile.py")]
    typed = shlex.join(["nox", *elsewhere, "-s", "conformance", "--"])
    process = subprocess.Popen(
        [python.with_name("kvconform"), "run", *session.posargs],
        cwd=folder,
        env=os.environ | {"KVCONFORM_RUN_COMMAND": typed},
    )
    while process.returncode is None:
        # Ctrl-C reaches the suite too, which then writes its report.
        with contextlib.suppress(KeyboardInterrupt):
            process.wait()
    if process.returncode == 1:
        session.error("a violation was found")
    if process.returncode != 0:
        # nox itself would turn every failure into 1.
        raise SystemExit(NO_VERDICT)


@nox.session
def tests(session: nox.Session) -> None:
    """Run the project's own tests. Arguments go to pytest."""
    python = project_environment(session, "test").python
    session.run(
        python,
        "-m",
        "pytest",
        *(session.posargs or ["-n", "auto", "--maxprocesses=4", "--dist=worksteal"]),
    )


@nox.session
def lint(session: nox.Session) -> None:
    """Check style, types and the import rules."""
    python = project_environment(session, "lint").python
    session.run(python, "-m", "ruff", "check", ".")
    session.run(python, "-m", "ruff", "format", "--check", ".")
    session.run(python, "-m", "mypy")
    # import-linter has no `python -m`, and its script may be among the caller's.
    session.run(python, "-c", "from importlinter.cli import lint_imports_command as main; main()")


@nox.session
def golden(session: nox.Session) -> None:
    """Regenerate the schemas and generated docs, or with `-- --check` check them."""
    session.run(project_environment(session, "golden").python, "tools/golden.py", *session.posargs)


@nox.session
def faults(session: nox.Session) -> None:
    """Show which clauses catch which fault: `-- [ID...] [--all]`."""
    session.run(project_environment(session).python, "tools/faults.py", *session.posargs)


@nox.session
def server_faults(session: nox.Session) -> None:
    """Put the faults behind the example server, and count those that are caught: `-- [ID...]`."""
    session.run(project_environment(session).python, "tools/server_faults.py", *session.posargs)


@nox.session
def mutation(session: nox.Session) -> None:
    """Mutate the reference, and count the mutants that the suite fails. See `-- --help`."""
    python = project_environment(session, "mutation").python
    session.run(python, "-m", "mutation", *session.posargs, env={"PYTHONPATH": str(ROOT / "tools")})


@nox.session
def backends(session: nox.Session) -> None:
    """Install real engines and run the suite on them: `-- [NAME...] [--brief] [ARGS]`."""
    engines, arguments = chosen_engines(session)
    is_brief = "--brief" in arguments
    arguments = [argument for argument in arguments if argument != "--brief"]
    for engine in engines:
        python = backend_environment(session, engine.folder.name).python
        gate(session, python, engine, "baseline.json", [*[shard_of(12)] * is_brief, *arguments])
        for name, option in engine.options.items():
            own = [f"--impl-option={option}", *[shard_of(24)] * is_brief]
            gate(session, python, engine, f"baseline-{name}.json", [*own, *arguments])
        session.run(python, ROOT / "tools/bugs.py", engine.folder, env=NO_USAGE_REPORTS)
        for test in ROOT.glob(f"tests/backends/test_{engine.package.replace('-', '_')}.py"):
            session.run(python, "-m", "pytest", "-q", test, env=NO_USAGE_REPORTS)


@nox.session
def releases(session: nox.Session) -> None:
    """Run the suite on each listed release of an engine: `-- [NAME[==VERSION]...] [ARGS]`."""
    engines, arguments = chosen_engines(session)
    for engine in engines:
        name = engine.folder.name
        asked = [
            word.partition("==")[2] for word in session.posargs if word.startswith(f"{name}==")
        ]
        environment = backend_environment(session, name)
        for version in asked or engine.releases:
            packages = [f"{engine.package}=={version}"]
            packages += engine.releases.get(version, {}).get("bare", "").split()
            path = environment.install_apart(*packages)
            baseline = "baseline.json" if version == engine.version else f"releases/{version}.json"
            gate(session, environment.python, engine, baseline, arguments, PYTHONPATH=str(path))


def shard_of(count: int) -> str:
    """CI sets another turn for each commit, so that in time every case runs."""
    turn = int(os.environ.get("KVCONFORM_TURN", 0))
    return f"--shard={turn % count + 1}/{count}"


def chosen_engines(session: nox.Session) -> tuple[list[Engine], list[str]]:
    """Those that the arguments begin with, or else all, and the other arguments."""
    words = list(takewhile(lambda word: not word.startswith("-"), session.posargs))
    names = dict.fromkeys(word.partition("==")[0] for word in words)
    if unknown := [name for name in names if name not in ENGINES]:
        session.error(f"No engine is called {unknown[0]!r}. There is: {', '.join(ENGINES)}.")
    return [ENGINES[name] for name in names or ENGINES], session.posargs[len(words) :]


def gate(
    session: nox.Session, python: Path, engine: Engine, file: str, arguments: list[str], **env: str
) -> None:
    """A run against the baseline in this file, if there is one yet or it is to be written."""
    baseline, is_updating = engine.folder / file, "--update-baseline" in arguments
    with tempfile.TemporaryDirectory() as report, session.chdir(session.invoked_from):
        command = [python.with_name("kvconform"), "run", f"--impl={engine.folder.name}", "-n", "2"]
        command += [f"--baseline={baseline}"] * (baseline.exists() or is_updating)
        command += [*engine.arguments.split(), *arguments, *[f"--report={report}"] * is_updating]
        session.run(*command, env=NO_USAGE_REPORTS | env)
        if is_updating:
            session.run(python, ROOT / "tools/results.py", baseline, report)


@nox.session
def connectors(session: nox.Session) -> None:
    """Install real connectors and their servers, and test them: `-- [NAME...] [ARGS]`."""
    environment = backend_environment(session, "sglang", "vllm")
    environment.install(*CONNECTOR_DEPENDENCIES.split())
    environment.install("--no-deps", LMCACHE)
    variables = dict(NO_USAGE_REPORTS)
    if not shutil.which("redis-server"):
        redis = conda_programs(session, "redis", "redis-server")
        variables["PATH"] = f"{os.environ['PATH']}{os.pathsep}{redis}"
    python, older = environment.python, environment.install_apart(VLLM_FOR_LMCACHE)
    with session.chdir(session.invoked_from):
        arguments = [*session.posargs, f"--vllm-for-lmcache={older}"]
        session.run(python, ROOT / "tools/connectors.py", *arguments, env=variables)
    folder = ROOT / "backends/connectors"
    for script in [] if session.posargs else sorted(folder.glob("[!_]*.py")):
        path = {"PYTHONPATH": str(older)} if script.name.startswith("lmcache") else {}
        session.run(python, ROOT / "tools/bugs.py", folder, script.name, env=variables | path)


@nox.session
def servers(session: nox.Session) -> None:
    """Install real servers, serve the canary from each, and test it: `-- [NAME...] [ARGS]`."""
    known = [*SERVERS_FROM_CONDA, *(name for name in ENGINES if ENGINES[name].server)]
    names = list(takewhile(lambda word: not word.startswith("-"), session.posargs))
    if unknown := [name for name in names if name not in known]:
        session.error(f"No server is called {unknown[0]!r}. There is: {', '.join(known)}.")
    python = project_environment(session).python
    for name in names or known:
        variables: dict[str, str] = {}
        if name in SERVERS_FROM_CONDA:
            programs = conda_programs(session, name, SERVERS_FROM_CONDA[name])
        else:
            programs, variables = server_environment(session, name)
        arguments = session.posargs[len(names) :]
        with session.chdir(session.invoked_from):
            session.run(
                python, ROOT / "tools/servers.py", name, programs, *arguments, env=variables
            )


def conda_programs(session: nox.Session, name: str, package: str) -> Path:
    """Installs the package from conda-forge under `.nox/`, and returns the folder of programs."""
    prefix = ROOT / ".nox" / name
    if not (prefix / "bin").exists():
        create = ["create", "--yes", f"--prefix={prefix}", "--channel=conda-forge", package]
        session.run("micromamba", *create, external=True, silent=True)
    return prefix / "bin"


@nox.session
def examples(session: nox.Session) -> None:
    """Run the suite on a checkout of an outside engine: `-- NAME CHECKOUT [ARGS]`."""
    if len(session.posargs) < 2 or session.posargs[0] not in EXAMPLES:
        session.error(f"Write `nox -s examples -- {'|'.join(EXAMPLES)} CHECKOUT [ARGS]`.")
    name, checkout, *arguments = session.posargs
    environment = Environment(session, name, sys.executable, linked=[])
    environment.install("-e", str(ROOT), *EXAMPLES[name].split())
    folder = ROOT / "examples" / name
    command = [environment.python.with_name("kvconform"), "run", f"--impl={name}_adapter"]
    options = [f"--impl-option=checkout={checkout}", f"--baseline={folder / 'baseline.json'}"]
    with session.chdir(session.invoked_from):
        session.run(*command, *options, *arguments, env={"PYTHONPATH": str(folder)})
        for script in sorted(set(folder.glob("[!_]*.py")) - {folder / f"{name}_adapter.py"}):
            session.run(environment.python, script, checkout)


@nox.session
def bench(session: nox.Session) -> None:
    """Time the reference beside vLLM and SGLang. Arguments go to `kvconform bench`."""
    command = backend_environment(session, "sglang", "vllm").python.with_name("kvconform")
    impls = ["--impl=kvref", "--impl=vllm", "--impl=sglang"]
    session.run(command, "bench", *impls, *session.posargs, stderr=None)


@nox.session
def scaling(session: nox.Session) -> None:
    """Show how the reference's time and memory grow with its pool and its traffic."""
    session.run(project_environment(session).python, "tools/scaling.py", *session.posargs)


@nox.session
def agentic(session: nox.Session) -> None:
    """Compare the hit rates of the reference, vLLM and SGLang: `-- TRACE FOLDER`."""
    environment = backend_environment(session, "sglang", "vllm")
    environment.install("-e", f"{ROOT}[plot]")
    with session.chdir(session.invoked_from):
        session.run(environment.python, ROOT / "tools/agentic.py", *session.posargs)


@nox.session
def gpu(session: nox.Session) -> None:
    """With your CUDA build of torch: every check and benchmark that needs a GPU."""
    session.run(project_environment(session, "test").python, "tools/gpu.py", *session.posargs)


@nox.session
def models(session: nox.Session) -> None:
    """Serve transformers models from kvref and check their logits. Arguments go to pytest."""
    environment = project_environment(session)
    environment.install("-e", f"{ROOT}[transformers]", "transformers==5.19.0", "peft==0.22.0")
    session.run(environment.python, "-m", "pytest", "tests/models", *session.posargs)
    session.run(environment.python, "examples/chat/chat.py")


def backend_environment(session: nox.Session, *names: str) -> Environment:
    environment = Environment(session, "-".join(names), sys.executable, linked=[])
    for engine in (ENGINES[name] for name in names):
        environment.install("-e", str(ROOT), *engine.dependencies.split())
        environment.install(
            "--no-deps", f"{engine.package}=={engine.version}", *engine.bare.split()
        )
    return environment


def server_environment(session: nox.Session, name: str) -> tuple[Path, dict[str, str]]:
    """The folder of its programs, and the variables with which they find the server's release."""
    environment, engine = backend_environment(session, name), ENGINES[name]
    server = engine.server or {}
    environment.install("-e", str(ROOT), *server["dependencies"].split())
    variables = {}
    if "version" in server:
        release = environment.install_apart(f"{engine.package}=={server['version']}")
        variables["PYTHONPATH"] = str(release)
    return environment.python.parent, variables
