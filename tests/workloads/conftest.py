import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from kvconform.cli import app


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(verb, trace, *arguments, status=0):
        """`trace` is rows, a file's bytes or a path. Gives the JSON, or else all that is said."""
        if isinstance(trace, list):
            trace = "".join(json.dumps(row) + "\n" for row in trace).encode()
        if isinstance(trace, bytes):
            Path("trace").write_bytes(trace)
            trace = "trace"
        result = CliRunner().invoke(app, [verb, trace, *arguments])
        assert (result.exit_code, "Traceback" in result.output) == (status, False), result.output
        return json.loads(result.stdout) if "--json" in arguments and not status else result.output

    return run


@pytest.fixture
def reused(command):
    return lambda *arguments: command("simulate", *arguments, "--json")["reused_tokens"]
