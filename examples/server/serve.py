"""A small OpenAI server for the canary, on kvref or on any manager that lists its copies."""

import argparse
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from queue import Empty, SimpleQueue
from select import select
from threading import Event, Thread
from typing import Any

from engine import Engine, Job
from paged_canary import LAYERS, PagedCanary

from kvconform import load_implementation
from kvconform.canary.families import FAMILIES, Family
from kvconform.canary.vocabulary import as_text, as_tokens
from kvconform.protocol import Implementation, Scope, Setup

CONTEXT = 1024
CACHE = {"tokens_per_block": 16, "max_tokens": CONTEXT, "max_util_for_resume": 1.0}
"""The pool holds one request of full size and no more, so that a leak shows."""
ADAPTERS = {"canary": None, "lora-1": 1, "lora-2": 2}
_SECONDS_BETWEEN_POLLS = 0.002
SERVED = [name for name, family in FAMILIES.items() if LAYERS.keys() >= set(family.layers)]


class Server(ThreadingHTTPServer):
    request_queue_size = 128
    engine: Engine


class Handler(BaseHTTPRequestHandler):
    server: Server
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with suppress(ConnectionError):  # A client may leave at any time.
            super().handle()

    def do_GET(self) -> None:
        if self.path == "/v1/models":
            self._send(200, {"data": [{"id": name, "max_model_len": CONTEXT} for name in ADAPTERS]})
        else:
            self._send(404, {"error": "no such path"})

    def do_POST(self) -> None:
        if self.path not in ("/v1/completions", "/v1/chat/completions"):
            self._send(404, {"error": "no such path"})
            return
        try:
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            jobs = self._jobs(body)
        except (ValueError, KeyError, TypeError) as error:
            self._send(400, {"error": repr(error)})
            return
        prompt_tokens = len(jobs[0].tokens)
        for job in jobs:
            self.server.engine.submit(job)
        respond = self._stream if body.get("stream") else self._answer
        try:
            respond(jobs, prompt_tokens)
        finally:
            for job in jobs:
                job.is_aborted = True

    def log_message(self, *_: object) -> None:
        """Log nothing, as the suite sends hundreds of requests."""

    def _jobs(self, body: Mapping[str, Any]) -> list[Job]:
        text = body.get("prompt") or "".join(message["content"] for message in body["messages"])
        if not (text and 0 < body["max_tokens"] <= CONTEXT - len(text) and body.get("n", 1) > 0):
            raise ValueError(f"a request has from 1 to {CONTEXT} tokens")
        scope = Scope(ADAPTERS[body["model"]], body.get("cache_salt"))
        conversation, samples = self.headers["X-Session-ID"], body.get("temperature", 1) > 0
        output: Any = SimpleQueue()
        return [
            Job(as_tokens(text), body["max_tokens"], output, scope, conversation, samples)
            for _ in range(body.get("n", 1))
        ]

    def _answer(self, jobs: list[Job], prompt_tokens: int) -> None:
        texts = [""] * len(jobs)
        for index, result in self._results(jobs):
            if isinstance(result, Exception):
                self._send(500, {"error": repr(result)})
                return
            texts[index] += result
        choices = [self._choice(index, text, "message") for index, text in enumerate(texts)]
        self._send(200, {"choices": choices, "usage": _usage(jobs, prompt_tokens)})

    def _stream(self, jobs: list[Job], prompt_tokens: int) -> None:
        self._begin(200, "text/event-stream")
        for index, result in self._results(jobs):
            if isinstance(result, Exception):
                self._event(json.dumps({"error": repr(result)}))
                return
            self._event(json.dumps({"choices": [self._choice(index, result, "delta")]}))
        self._event(json.dumps({"choices": [], "usage": _usage(jobs, prompt_tokens)}))
        self._event("[DONE]")

    def _results(self, jobs: list[Job]) -> Iterator[tuple[int, str | Exception]]:
        """Each token or error as it comes, with the index of its choice."""
        unfinished = len(jobs)
        while unfinished:
            try:
                job, result = jobs[0].output.get(timeout=_SECONDS_BETWEEN_POLLS)
            except Empty:
                # The whole request has been read, so a readable socket means the client has left.
                if select([self.connection], [], [], 0)[0]:
                    raise ConnectionAbortedError from None
                continue
            if result is None:
                unfinished -= 1
            else:
                yield jobs.index(job), as_text([result]) if isinstance(result, int) else result

    def _choice(self, index: int, text: str, key: str) -> dict[str, Any]:
        content = {key: {"content": text}} if "chat" in self.path else {"text": text}
        return {"index": index, **content}

    def _begin(self, status: int, content_type: str) -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.end_headers()

    def _send(self, status: int, content: Mapping[str, Any]) -> None:
        self._begin(status, "application/json")
        self.wfile.write(json.dumps(content).encode())

    def _event(self, data: str) -> None:
        self.wfile.write(f"data: {data}\n\n".encode())


def _usage(jobs: list[Job], prompt_tokens: int) -> dict[str, Any]:
    details = {"cached_tokens": jobs[0].cached_tokens}
    return {"prompt_tokens": prompt_tokens, "prompt_tokens_details": details}


@contextmanager
def serving(
    implementation: Implementation,
    family: Family,
    cache: Mapping[str, Any],
    port: int = 0,
    device: str | None = None,
) -> Iterator[str]:
    """Yields the server's address. `cache` has changes to its `kv_cache_config`.

    With a `device`, the canary's KV is kept on that device, in the manager's own tensors.
    """
    llm_args = {"max_seq_len": CONTEXT, "kv_cache_config": {**CACHE, **cache}}
    layers = [LAYERS[kind] for kind in family.layers]
    options = {} if device else {"memory": "listed"}
    manager = implementation.create(Setup(llm_args, layers, options, device))
    with Server(("127.0.0.1", port), Handler) as server:
        server.engine = Engine(manager, PagedCanary(family, manager, has_tensors=bool(device)))
        Thread(target=server.engine.run, daemon=True).start()
        Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            server.engine.submit(None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--impl", default="kvref", help="such as kvconform.faults:ID")
    parser.add_argument("--family", default="llama", choices=SERVED)
    parser.add_argument("--cache", default="{}", type=json.loads, help="kv_cache_config, as JSON")
    parser.add_argument("--port", default=8080, type=int)
    parser.add_argument("--device", help="such as cuda: keep the entries in the manager's tensors")
    given = parser.parse_args()
    implementation, family = load_implementation(given.impl), FAMILIES[given.family]
    with serving(implementation, family, given.cache, given.port, given.device) as address:
        print(f"Serving at {address}", flush=True)
        with suppress(KeyboardInterrupt):
            Event().wait()


if __name__ == "__main__":
    main()
