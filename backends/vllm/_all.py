"""Runs every script in one process, because importing vLLM takes most of their time."""

import runpy
import sys
from pathlib import Path

gone = []
for script in sorted(Path(__file__).parent.glob("[!_]*.py")):
    print(script.name)
    try:
        runpy.run_path(str(script), run_name="__main__")
    except SystemExit as end:
        if end.code:
            gone.append(script.name)
if gone:
    sys.exit(f"These no longer show their bug: {', '.join(gone)}")
