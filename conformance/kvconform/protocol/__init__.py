"""The adapter protocol. It needs only the standard library and NumPy."""

from kvconform.protocol.connector import Connector, Tables, TableUpdate
from kvconform.protocol.declaration import (
    PROTOCOL_VERSION,
    Capability,
    Declaration,
    Group,
    Layout,
    Pool,
    Traits,
)
from kvconform.protocol.manager import Implementation, Manager, OwningTensors, Probing, Setup
from kvconform.protocol.messages import (
    Admission,
    Copy,
    Layer,
    Media,
    Reason,
    Request,
    Reservation,
    Scope,
    Usage,
)

__all__ = [
    "PROTOCOL_VERSION",
    "Admission",
    "Capability",
    "Connector",
    "Copy",
    "Declaration",
    "Group",
    "Implementation",
    "Layer",
    "Layout",
    "Manager",
    "Media",
    "OwningTensors",
    "Pool",
    "Probing",
    "Reason",
    "Request",
    "Reservation",
    "Scope",
    "Setup",
    "TableUpdate",
    "Tables",
    "Traits",
    "Usage",
]
