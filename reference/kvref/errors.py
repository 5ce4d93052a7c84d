"""Misuse of a manager. A call that raises one of these has changed nothing."""


class KVCacheError(Exception):
    """The base of every error that kvref raises."""


class InvalidSetupError(KVCacheError, ValueError):
    """No manager can be made from these settings and layers."""


class InvalidRequestError(KVCacheError, ValueError):
    """An argument makes no sense, or the call makes none in the request's present state."""


class RequestTooLongError(InvalidRequestError):
    """The request could not run even with the whole pool to itself."""


class DuplicateRequestError(InvalidRequestError):
    """A live request already has this id."""


class UnknownRequestError(KVCacheError, KeyError):
    """No live request has this id: it was never admitted, or it has been released."""

    __str__ = Exception.__str__


class ConnectorError(KVCacheError, RuntimeError):
    """A connector gave an answer that its hooks do not allow."""
