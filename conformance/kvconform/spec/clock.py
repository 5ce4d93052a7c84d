"""Leases and deadlines."""

from kvconform.spec.clause import Chapter, Clause

TIME = Chapter(
    "Time",
    "The suite owns the clock, and no case sleeps. Under `transfer_timeout`, a connector's offer "
    "is a lease: once it has run out, the store may have evicted those tokens in silence. A "
    "transfer may also never end. The manager tells the connector to `cancel` what it gives up.",
    (
        Clause(
            "CLOCK-1",
            "MUST",
            "clock",
            "A load or a save that has been under way for longer than the timeout is cancelled "
            "within three steps. A live request is then computed, and an ended one frees its "
            "pages.",
            "Otherwise the request waits for ever, or its pages are lost.",
        ),
        Clause(
            "CLOCK-2",
            "MUST",
            "clock",
            "No load begins later than the timeout after its offer. No page of a transfer is given "
            "away before the transfer has ended or been cancelled.",
            "The load would bring another's KV, or write to a page that has a new owner.",
        ),
        Clause(
            "CLOCK-3",
            "MUST",
            "clock",
            "No transfer is cancelled before it has been under way for the timeout.",
            "A deadline that counts the time in the queue fails sound transfers on a busy server.",
        ),
    ),
)
