"""What must hold. Each check observes a driver's events, and raises a `Violation`."""

from typing import Any

from kvconform.checks.connector import ConnectorCheck
from kvconform.checks.contents import ContentCheck
from kvconform.checks.conversations import OverlapCheck
from kvconform.checks.deadlines import DeadlineCheck
from kvconform.checks.hits import HitCheck
from kvconform.checks.kv_events import KvEventCheck
from kvconform.checks.model.cache import CacheModel
from kvconform.checks.model.conversations import ConversationModel
from kvconform.checks.model.listing import ListingModel
from kvconform.checks.model.store import StoreModel, Stores
from kvconform.checks.model.usage import UsageModel
from kvconform.checks.pages import PageCheck
from kvconform.checks.situations import Situations
from kvconform.checks.statistics import StatsCheck
from kvconform.driver.state import State
from kvconform.results import Notes

CHECKS = ConnectorCheck, PageCheck, HitCheck, KvEventCheck, StatsCheck, OverlapCheck, DeadlineCheck


def watch(state: State, contents: ContentCheck, notes: Notes, stores: Stores) -> CacheModel:
    """Register every observer of a driver, and return the model of its cache.

    The checks hear of an event before that model does, so that an event cannot justify itself.
    """
    model = CacheModel(state, notes, StoreModel(state, stores))
    observers: list[Any] = [contents, UsageModel(model), ListingModel(model)]
    observers += [
        model.turns,
        model.waiting,
        *(check(model) for check in CHECKS),
        model,
        ConversationModel(model),
    ]
    observers += [model.store] if state.config.store else []
    if notes.situations is not None:
        situations = Situations(model)
        observers.append(situations)
        notes.situations.append(situations.shown)
    state.watch(*(observer.observe for observer in observers))
    return model
