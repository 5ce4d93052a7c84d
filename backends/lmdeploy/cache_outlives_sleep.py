"""Shows, with LMDeploy's own `Engine.sleep`, that the trie outlives the memory that it points to.

Sleeping frees the KV cache, and is the documented way to new weights. It ends every session and
leaves the trie, so a prompt that came before is a hit on blocks that hold nothing.
"""

# mypy: disable-error-code="import-not-found, import-untyped"

import asyncio
import sys
from unittest.mock import AsyncMock, Mock

from _server import BLOCK, Server, verdict
from lmdeploy.pytorch.engine.engine import Engine

REQUEST = list(range(2 * BLOCK + 1)), 1

if __name__ == "__main__":
    server = Server(8)
    server.serve(REQUEST)
    engine = Engine.__new__(Engine)
    engine.scheduler, engine.req_manager, engine._engine_loop = server.scheduler, Mock(), None
    engine.executor = Mock(sleep=AsyncMock())
    asyncio.run(engine.sleep())
    engine.wakeup()
    [hit] = server.serve(REQUEST)
    print(f"after sleep and wakeup, a repeated prompt reuses {hit} tokens")
    sys.exit(verdict(hit > 0))
