"""The numbered clauses, from which docs/spec.md is generated."""

from kvconform.spec import (
    clock,
    config,
    connector,
    core,
    hybrid,
    models,
    reports,
    retention,
    reuse,
    server,
    serving,
    tiers,
)
from kvconform.spec.clause import PROFILES, Chapter, Clause

CHAPTERS: tuple[Chapter, ...] = (
    core.CALLS,
    core.CONTENTS,
    core.PAGES,
    reuse.PREFIXES,
    reuse.PARTIAL,
    reuse.SCOPES,
    reuse.PROBES,
    reuse.EVICTION,
    reuse.POLICIES,
    hybrid.LAYERS,
    hybrid.SNAPSHOTS,
    hybrid.CONVERSATIONS,
    reports.STATISTICS,
    reports.EVENTS,
    connector.CONNECTORS,
    connector.STORES,
    tiers.TIERS,
    tiers.SCHEDULING,
    serving.FORKS,
    serving.DRAFTS,
    serving.STATES,
    serving.WEIGHTS,
    serving.REPLICAS,
    serving.DISAGGREGATION,
    models.GROUPS,
    models.DRAFT_MODELS,
    models.BUDGETS,
    clock.TIME,
    retention.RETENTION,
    config.CONFIGURATION,
    server.SERVERS,
)
CLAUSES: dict[str, Clause] = {
    clause.id: clause for chapter in CHAPTERS for clause in chapter.clauses
}

__all__ = ["CHAPTERS", "CLAUSES", "PROFILES"]
