"""Shows, with vLLM's calls alone, that a token computed from a failed load reaches the client.

Bob hits the blocks that alice computes, in the same step, from those that she loads. With a sliding
window his table does not have the loaded blocks, and the scheduler looks only for those. It accepts
the token that he samples, under the default `kv_load_failure_policy="fail"` too.
"""

import sys

from _setup import FULL, NULL_BLOCK, WINDOW, add, fail_load, new_scheduler, table, verdict


def bob_gets_a_token(kind: str, spec: object, policy: str) -> bool:
    scheduler = new_scheduler(spec, policy=policy)
    add(scheduler, "alice")
    add(scheduler, "bob")
    step, bob = scheduler.schedule(), scheduler.requests["bob"]
    shared = set(table(scheduler, "alice")) & set(table(scheduler, "bob")) - {NULL_BLOCK}
    invalid = fail_load(scheduler, step)
    tokens = list(bob.output_token_ids)
    print(
        f"{kind}, {policy}: invalid {sorted(invalid)}; bob shares {sorted(shared)}, gets {tokens}"
    )
    return bool(shared and tokens)


if __name__ == "__main__":
    control = bob_gets_a_token("full", FULL, "fail")
    shown = [bob_gets_a_token("window", WINDOW, policy) for policy in ("fail", "recompute")]
    sys.exit(verdict(all(shown) and not control))
