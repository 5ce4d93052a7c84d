"""The entries of a store in a folder."""

from pathlib import Path


class Files:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def keys(self) -> list[Path]:
        return [path for path in self._folder.rglob("*") if path.is_file()]

    def __getitem__(self, path: Path) -> bytes:
        return path.read_bytes()

    def __setitem__(self, path: Path, content: bytes) -> None:
        path.write_bytes(content)

    def __delitem__(self, path: Path) -> None:
        path.unlink()
