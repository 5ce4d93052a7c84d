"""mlx-lm's own `ResponseGenerator`, without HTTP, on tiny models with random weights."""

# mypy: disable-error-code="import-not-found, import-untyped"

import json
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import mlx.core as mx
from mlx_lm import server
from mlx_lm.models import llama
from mlx_lm.models.cache import LRUPromptCache
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

_WORDS = 64


class Server:
    def __init__(self, generator: Any) -> None:
        self.generator = generator

    def complete(self, prompt: list[int], max_tokens: int) -> tuple[int, list[int]]:
        """Returns the hit, and the greedy reply."""
        text = " ".join(f"w{token}" for token in prompt)
        context, responses = self.generator.generate(
            server.CompletionRequest("text", text, [], None, None),
            server.GenerationArguments(
                server.ModelDescription("default_model", "default_model", None),
                server.SamplingArguments(0.0, 1.0, 0, 0.0, 0.0, 0.1),
                server.LogitsProcessorArguments(None, 0.0, 20, 0.0, 20, 0.0, 20),
                stop_words=[],
                max_tokens=max_tokens,
                num_draft_tokens=3,
                logprobs=False,
                top_logprobs=0,
                seed=None,
                chat_template_kwargs=None,
            ),
        )
        reply = [response.token for response in responses]
        return context.prompt_cache_count, reply


@contextmanager
def serving(*, window: int | None = None, with_drafts: bool = False) -> Iterator[Server]:
    mx.disable_compile()  # On a CPU it would need a C++ compiler.
    with TemporaryDirectory() as folder:
        arguments = Namespace(
            model=_save(Path(folder, "model"), seed=0, window=window),
            draft_model=_save(Path(folder, "draft"), seed=1, window=None) if with_drafts else None,
            adapter_path=None,
            pipeline=False,
            trust_remote_code=False,
            chat_template="",
            use_default_chat_template=False,
            decode_concurrency=32,
            prompt_concurrency=8,
            prefill_step_size=2048,
            prompt_cache_bytes=None,
            kv_bits=None,
            kv_group_size=64,
            quantized_kv_start=0,
        )
        generator = server.ResponseGenerator(server.ModelProvider(arguments), LRUPromptCache())
        try:
            yield Server(generator)
        finally:
            generator.stop_and_join()


def verdict(shows: bool) -> int:
    print("The bug shows." if shows else "The bug does not show.")
    return 0 if shows else 1


def _save(folder: Path, seed: int, window: int | None) -> str:
    config = {
        "model_type": "llama",
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "intermediate_size": 32,
        "num_attention_heads": 2,
        "rms_norm_eps": 1e-5,
        "vocab_size": _WORDS,
        "tie_word_embeddings": False,
        "layer_types": ["full_attention", "sliding_attention" if window else "full_attention"],
        "sliding_window": window,
    }
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(_WORDS)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config))
    mx.random.seed(seed)
    llama.Model(llama.ModelArgs.from_dict(config)).save_weights(str(folder / "model.safetensors"))
    return str(folder)
