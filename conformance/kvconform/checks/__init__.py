"""What must hold. Each check observes a driver's events, and raises a `Violation`."""

from kvconform.checks.connector import ConnectorCheck
from kvconform.checks.conversations import OverlapCheck
from kvconform.checks.hits import HitCheck
from kvconform.checks.kv_events import KvEventCheck
from kvconform.checks.pages import PageCheck
from kvconform.checks.statistics import StatsCheck

CHECKS = ConnectorCheck, PageCheck, HitCheck, KvEventCheck, StatsCheck, OverlapCheck
"""Each is made from the model. `ContentCheck` needs none, and so also serves trace replay."""
