"""The last line of defence for the exit status: 1 is only ever a violation."""

import signal
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from kvconform.launcher.order import Order

__all__ = ["execute"]

NO_VERDICT = 2


def execute(
    order: Order,
    option_pairs: Sequence[str],
    report_folder: Path | None,
    shards: Sequence[Path] = (),
) -> int:
    """Carry out an order, or merge its shards. Show the report and give the exit status."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        from kvconform.cli.conduct import conduct

        return conduct(order, option_pairs, report_folder, shards)
    except KeyboardInterrupt:
        print("error: The run was interrupted.", file=sys.stderr)
    except OSError as error:
        print(f"error: {error}", file=sys.stderr)
    except Exception:
        traceback.print_exc()
        print("error: This is a fault of kvconform, not of the implementation.", file=sys.stderr)
    return NO_VERDICT
