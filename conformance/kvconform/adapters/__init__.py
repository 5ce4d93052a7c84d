"""The built-in adapters. No other part of the suite imports a backend."""


def untried(backend: str, version: str, *tried: str) -> list[str]:
    """A warning for `Declaration.warnings`, unless the adapter has been run on this version."""
    if version.partition("+")[0] in tried:
        return []
    return [
        f"This adapter has been tried with {backend} {' and '.join(tried)}, not with {version}. "
        "It calls internal interfaces, so check a failure against the adapter first."
    ]
