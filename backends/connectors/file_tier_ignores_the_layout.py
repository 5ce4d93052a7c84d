"""Shows that `OffloadingConnector`'s file tier gives engines of two layouts the same files."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from _engine import Engine, verdict


def folders_made(*engines: dict[str, str]) -> int:
    with TemporaryDirectory() as root:
        extra = {
            "cpu_bytes_to_use": 2**20,
            "spec_name": "TieringOffloadingSpec",
            "secondary_tiers": [{"type": "fs", "root_dir": root}],
        }
        for settings in engines:
            Engine("OffloadingConnector", extra, worker=False, **settings).close()  # type: ignore[arg-type]
        count = len(list(Path(root).iterdir()))
    print(f"{engines}: {count} folders")
    return count


if __name__ == "__main__":
    control = folders_made({"dtype": "float16"}, {"dtype": "bfloat16"})
    sys.exit(verdict(folders_made({"layout": "LBHNC"}, {"layout": "LBNHC"}) < control))
