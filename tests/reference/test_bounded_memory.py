"""What kvref remembers is bounded by its pools, however many requests it has seen."""

import gc
import sys

from serving import make, prefill

import kvref


def blocks_after(serve, numbers):
    for number in numbers:
        serve(number)
    gc.collect()
    return sys.getallocatedblocks()


def test_abandoned_conversations_leave_no_growing_memory():
    manager = make([kvref.SlidingWindow(4)], policy="per_conversation")

    def serve(number):
        prefill(manager, number, [number] * 4, conversation=f"chat-{number}")
        manager.release(number)

    warm = blocks_after(serve, range(5000))
    assert blocks_after(serve, range(5000, 100_000)) - warm < 1000


def test_scopes_media_and_repeated_hits_leave_no_growing_memory():
    manager = make(event_buffer_max_size=8)

    def serve(number):
        media = [kvref.Media(0, 1, number.to_bytes(4, "big"))]
        prefill(manager, "popular", range(9))
        prefill(manager, "unique", range(6), scope=kvref.ReuseScope(salt=number), media=media)
        manager.release("unique")
        manager.release("popular")

    warm = blocks_after(serve, range(500))
    assert blocks_after(serve, range(500, 5000)) - warm < 1000
