"""What a server offers is found out, and a server that cannot be judged gets no verdict."""

import random
import socket

import pytest
import serve
from engine import Job
from paged_canary import PagedCanary

from kvconform.loading import LoadError
from kvconform.server.address import KEY_VARIABLE, root_of
from kvconform.server.calibration import calibrate
from kvconform.server.client import Endpoint
from kvconform.server.subject import HitRule


def calibrated(address, **options):
    return calibrate(address, options, patience=5, warm_up=5)


def answer_all(monkeypatch, status, content, method="do_POST"):
    def answer(self):
        self.rfile.read(int(self.headers["Content-Length"] or 0))
        self._send(status, content)

    monkeypatch.setattr(serve.Handler, method, answer)


@pytest.mark.parametrize("family", serve.SERVED)
def test_the_family_is_found(start, family):
    assert calibrated(start(family=family)).family.name == family


@pytest.mark.parametrize("size", [1, 16, 48, 128])
def test_the_rounding_of_hits_is_measured(start, size):
    server = calibrated(start(tokens_per_block=size, max_tokens=2048, enable_partial_reuse=False))
    assert server.hit_rule == HitRule(size, recomputed_blocks=0)
    assert server.features >= {"chat", "choices", "cache_salt", "lora", "reuse", "streams"}


def test_a_server_without_reuse_is_asked_for_no_hit(start):
    server = calibrated(start(enable_block_reuse=False))
    assert server.hit_rule is None
    assert server.features.isdisjoint({"reuse", "cached_tokens", "cache_salt"})


def test_a_server_with_chat_alone_is_spoken_to_in_chat(start, monkeypatch):
    post = serve.Handler.do_POST

    def chat_only(self):
        self.path = self.path if "chat" in self.path else "/gone"
        post(self)

    monkeypatch.setattr(serve.Handler, "do_POST", chat_only)
    assert calibrated(start()).api == "chat"


def test_a_salt_that_is_ignored_is_not_offered_and_is_warned_of(start, monkeypatch):
    scope = serve.Scope
    monkeypatch.setattr(serve, "Scope", lambda adapter, salt: scope(adapter))
    server = calibrated(start())
    assert "cache_salt" not in server.features
    assert "ignores it" in server.warnings[0]


def test_nothing_listens():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(LoadError, match="Cannot reach a server"):
            calibrated(f"http://127.0.0.1:{unused.getsockname()[1]}")


def test_nothing_answers():
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(LoadError, match="within"):
        calibrate(f"http://127.0.0.1:{silent.getsockname()[1]}", {}, patience=0.2, warm_up=0.2)


@pytest.mark.parametrize(
    ("status", "content", "cause"),
    [
        (200, {"choices": [{"text": "Hello!"}]}, "replied 'Hello!', so it serves another model"),
        (200, {"choices": "none"}, "not a completion"),
        (200, {"choices": [{"index": 7, "text": ""}]}, "a choice with the index 7"),
        (200, {"padding": "x" * 2**22}, "longer than 4 MiB"),
        (404, {"error": "no such model"}, "status 404.*no such model"),
    ],
)
def test_another_kind_of_server(start, monkeypatch, status, content, cause):
    answer_all(monkeypatch, status, content)
    with pytest.raises(LoadError, match=cause):
        calibrated(start())


def test_a_server_that_samples(start, monkeypatch):
    monkeypatch.setattr(serve, "Job", lambda *fields: Job(*fields[:-1], samples=True))
    with pytest.raises(LoadError, match="The server samples"):
        calibrated(start())


def test_a_server_whose_cold_replies_are_noisy(start, monkeypatch):
    forward, noise = PagedCanary.forward, random.Random(0)
    monkeypatch.setattr(PagedCanary, "forward", lambda *a: forward(*a) ^ (noise.random() < 0.1))
    with pytest.raises(LoadError, match=r"cold requests are wrong(.|\n)*quantised"):
        calibrated(start())


def test_a_context_that_is_too_short(start, monkeypatch):
    with pytest.raises(LoadError, match="has 1024 tokens, and this run needs 2048"):
        calibrated(start(), context="2048")
    answer_all(monkeypatch, 404, {}, "do_GET")
    with pytest.raises(LoadError, match="say so with --impl-option context"):
        calibrated(start(), context="2048")


def test_several_models_need_a_name(start, monkeypatch):
    answer_all(monkeypatch, 200, {"data": [{"id": "big"}, {"id": "small"}]}, "do_GET")
    with pytest.raises(LoadError, match="several models: big, small"):
        calibrated(start())
    assert calibrated(start(), model="canary").family.name == "llama"


def test_traffic_goes_to_no_other_address(start, monkeypatch):
    def redirect(self):
        self.send_response(307)
        self.send_header("Location", other)
        self.end_headers()

    with socket.create_server(("127.0.0.1", 0)) as elsewhere:
        other = f"http://127.0.0.1:{elsewhere.getsockname()[1]}"
        for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
            monkeypatch.setenv(name, other)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        address = start()
        calibrated(address)
        monkeypatch.setattr(serve.Handler, "do_GET", redirect)
        with pytest.raises(LoadError, match="a redirect, which is not followed"):
            calibrated(address)
        elsewhere.setblocking(False)
        with pytest.raises(BlockingIOError):
            elsewhere.accept()


@pytest.mark.parametrize("echo", ["a/b=c", r"a\/b\u003dc", "a%2Fb%3Dc", r"a\\/b=c"])
def test_an_escaped_key_is_hidden_too(echo):
    assert Endpoint("", "a/b=c").quote(f"bad {echo}!") == "bad [key]!"


def test_hits_on_cold_prompts_are_warned_of_and_can_be_ignored(start, monkeypatch):
    def all_cached(jobs, tokens):
        return {"prompt_tokens_details": {"cached_tokens": tokens - 1}}

    monkeypatch.setattr(serve, "_usage", all_cached)
    assert "cached_tokens=ignore" in calibrated(start()).warnings[0]
    assert not calibrated(start(), cached_tokens="ignore").judges_hits


def test_a_request_of_full_size_fits_in_the_pool(start):
    assert calibrated(start(), pool="300").context == 300
    with pytest.raises(LoadError, match="pool has 300 tokens"):
        calibrated(start(), pool="300", context="512")


def test_the_key_is_sent_and_never_shown(start, monkeypatch):
    def echo(self):
        self._send(401, {"error": f"refused {self.headers['Authorization']}"})

    monkeypatch.setattr(serve.Handler, "do_GET", echo)
    monkeypatch.setenv(KEY_VARIABLE, 's3cr"et')
    with pytest.raises(LoadError, match=r"refused Bearer \[key\]") as raised:
        calibrated(start())
    assert "s3cr" not in str(raised.value)


@pytest.mark.parametrize("end", ["", "/", "/v1", "/v1/", "/v1/chat/completions"])
def test_an_address_may_be_written_as_a_client_takes_it(end):
    assert root_of(f"http://127.0.0.1:80/team{end}") == "http://127.0.0.1:80/team"


@pytest.mark.parametrize("address", ["http://", "http://127.0.0.1:port", "http://[::1"])
def test_a_malformed_address(address):
    with pytest.raises(LoadError, match="is not an address"):
        root_of(address)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"contxt": "1"}, "nearest is 'context'"),
        ({"pool": "x"}, "pool: "),
        ({"context": "9"}, "256"),
    ],
)
def test_a_bad_option(options, cause):
    with pytest.raises(LoadError, match=cause):
        calibrated("http://127.0.0.1:1", **options)
