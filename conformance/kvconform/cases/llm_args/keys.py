"""Keys that are unknown, misspelt or no longer in use."""

from collections.abc import Sequence

from kvconform.cases.llm_args.parser import Parser
from kvconform.cases.llm_args.surroundings import CACHE, around
from kvconform.llm_args.manifest import Row

NESTED_POLICY = f"{CACHE}.block_reuse_config.block_reuse_policy"

_OLD_VALUES = {"block_reuse_policy": "per_request", "kv_cache_dtype": "fp8"}
"""Values that these keys once took, so that only the key can be the reason for a refusal."""


def stray_key_is_refused(section: str, retired: Sequence[str], parser: Parser) -> None:
    for key in ("no_such_setting", *retired):
        path = f"{section}.{key}".removeprefix(".")
        parser.expect_refusal("CONFIG-5", {**around(path), path: _OLD_VALUES.get(key, True)})


def former_name_leads_to_the_new(former: str, row: Row, clause: int, parser: Parser) -> None:
    parser.expect_refusal(f"CONFIG-{clause}", {former: row.default}, naming=row.path)


def misspelt_key_leads_to_the_nearest(parser: Parser) -> None:
    parser.expect_refusal("CONFIG-7", {f"{CACHE}.token_per_block": 32}, naming="tokens_per_block")
