"""Serves a transformers causal LM with its keys, values and recurrent states in kvref's pools."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, DynamicCache

from kvref import FullAttention, KVCacheManager, Layer, Recurrent, SlidingWindow, Step


class Batch:
    """One step as a paged kernel sees it. The requests' tokens are packed into one row."""

    def __init__(self, manager: KVCacheManager, step: Step, parents: Sequence[int] = ()) -> None:
        """With `parents`, the step is one request's last token and then a tree of drafts.

        `parents` has, for each draft, the index of the draft that it follows, or -1.
        """
        self.manager = manager
        self.tokens_per_block = manager.llm_args.kv_cache_config.tokens_per_block
        self.spans = list(step.granted.values())
        lengths = [len(span) for span in self.spans]
        self.masks = [torch.ones(length, length, dtype=torch.bool).tril() for length in lengths]
        """For each request, the attention mask among its tokens in this step."""
        for draft, parent in enumerate(parents, 1):
            self.masks[0][draft, :draft] = self.masks[0][1 + parent, :draft]
        pairs = zip(self.spans, self.masks, strict=True)
        self.positions = [span.start + mask.sum(dim=1) - 1 for span, mask in pairs]
        self.parts = [slice(start, stop) for start, stop in pairwise([0, *accumulate(lengths)])]
        """For each request, where its tokens lie in the packed row."""
        self.group_of = {layer: group for group in manager.groups for layer in group.layers}
        self.block_tables = [manager.block_table(step, group.index) for group in manager.groups]
        self.slot_mappings = [manager.slot_mapping(step, group.index) for group in manager.groups]


def paged_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    batch: Batch,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Q, K and V come as `[1, head, token, head_dim]`, with their positions already applied."""
    if any(options.get(name) is not None for name in ("softcap", "s_aux")):
        raise ValueError("this runner has neither soft-capped attention nor learned sinks")
    group = batch.group_of[module.layer_idx]
    size = batch.tokens_per_block
    tables, slots = batch.block_tables[group.index], batch.slot_mappings[group.index]
    outputs = []
    with batch.manager.layer(module.layer_idx) as pages:
        pages[slots // size, :, slots % size] = torch.cat((key, value)).permute(2, 0, 1, 3)
        requests = zip(tables, batch.spans, batch.parts, batch.positions, batch.masks, strict=True)
        for table, span, part, positions, mask in requests:
            window = group.kind.window if isinstance(group.kind, SlidingWindow) else span.stop
            read = torch.arange(max(0, span.start + 1 - window), span.stop, device=pages.device)
            keys, values = pages[table[read // size], :, read % size].permute(1, 2, 0, 3)
            read[-len(span) :] = positions  # A draft's place in the table is not its position.
            visible = read[-len(span) :, None] - read < window
            visible[:, -len(span) :] &= mask.to(visible.device)
            outputs.append(
                scaled_dot_product_attention(
                    query[:, :, part],
                    keys[None],
                    values[None],
                    visible,
                    scale=scaling,
                    enable_gqa=True,
                )
            )
    return torch.cat(outputs, dim=2).transpose(1, 2), None


AttentionInterface.register("kvref", paged_attention)


class PagedDeltaNet(torch.nn.Module):
    """A gated delta net whose page is its convolution's last inputs, then its recurrent state."""

    def __init__(self, mixer: Any, config: Any) -> None:
        super().__init__()
        self.mixer, self.config = mixer, config
        self.conv_shape = torch.Size((1, mixer.conv_dim, mixer.conv_kernel_size))
        self.state_shape = torch.Size((1, mixer.num_v_heads, mixer.head_k_dim, mixer.head_v_dim))
        self.sizes = [self.conv_shape.numel(), self.state_shape.numel()]

    def forward(self, hidden_states: Tensor, *, batch: Batch, **_: Any) -> Tensor:
        group = batch.group_of[self.mixer.layer_idx]
        tables, slots = batch.block_tables[group.index], batch.slot_mappings[group.index]
        outputs = []
        with batch.manager.layer(self.mixer.layer_idx) as pages:
            states = pages[:, 0, 0, 0]
            for table, span, part in zip(tables, batch.spans, batch.parts, strict=True):
                if span.start:
                    # Indexing with a one-element tensor, unlike a scalar, never waits for a GPU.
                    before = states[table[(span.start - 1) // batch.tokens_per_block, None]]
                else:
                    before = torch.zeros_like(states[:1])
                output, after = self._advance(hidden_states[:, part], before)
                states[slots[part][-1:]] = after.to(states.dtype)
                outputs.append(output)
        return torch.cat(outputs, dim=1)

    def _advance(self, hidden_states: Tensor, page: Tensor) -> tuple[Tensor, Tensor]:
        # The mixer takes its state only from a transformers cache, so it gets one for this call.
        cache = DynamicCache(config=self.config)
        index = self.mixer.layer_idx
        conv, state = torch.split(page, self.sizes, dim=1)
        cache.update_conv_state(conv.view(self.conv_shape), index)
        cache.update_recurrent_state(state.view(self.state_shape), index)
        output = self.mixer(hidden_states, cache_params=cache)
        held = cache.layers[index]
        after = (held.conv_states[0].flatten(1), held.recurrent_states[0].flatten(1))
        return output, torch.cat(after, dim=1)


@dataclass
class Reply:
    prompt: Sequence[int]
    tokens: list[int] = field(default_factory=list)
    reused: int = 0
    """How many of the prompt's tokens were not computed."""
    seconds_to_first_token: float = 0.0
    logits: list[Tensor] = field(default_factory=list)
    """With `keep_logits`, a row for each computed position, from `reused` on."""


class Runner:
    """Changes a model in place so that its layers read and write kvref's pages.

    Give `layers` to a `KVCacheManager` with the model's device and dtype.
    """

    def __init__(self, model: Any) -> None:
        self.model = model.eval()
        self.layers = [self._adopt(index) for index in range(model.config.num_hidden_layers)]
        model.set_attn_implementation("kvref")

    def generate(
        self,
        manager: KVCacheManager,
        prompts: Sequence[Sequence[int]],
        *,
        max_new_tokens: int,
        chunk: int = 256,
        stop_token: int | None = None,
        keep_logits: bool = False,
    ) -> list[Reply]:
        """Greedy replies, in one batch. A step computes up to `chunk` tokens of each request."""
        began = time.perf_counter()
        replies = [Reply(prompt) for prompt in prompts]
        live: dict[int, Reply] = {}
        started: set[int] = set()
        empty_steps = 0
        try:
            for request, reply in enumerate(replies):
                manager.admit(request, list(reply.prompt))
                live[request] = reply
            while live:
                step = manager.reserve(dict.fromkeys(live, chunk))
                # A failed load can also leave a step empty, but only once for each request.
                empty_steps = 0 if step.granted else empty_steps + 1
                if empty_steps > len(replies):
                    raise MemoryError("the pool cannot hold this batch, and nothing here preempts")
                logits = self.forward(manager, step, live, keep_logits) if step.granted else {}
                failed = manager.computed(step)
                for request, span in step.granted.items():
                    if request in failed:
                        continue
                    reply = live[request]
                    if request not in started:
                        # What `admit` promised is too much if a connector's load then fails.
                        reply.reused = span.start
                        started.add(request)
                    if keep_logits:
                        reply.logits.extend(logits[request])
                    if span.stop < len(reply.prompt):
                        continue
                    token = int(logits[request][-1].argmax())
                    reply.tokens.append(token)
                    if len(reply.tokens) == 1:
                        reply.seconds_to_first_token = time.perf_counter() - began
                    if token == stop_token or len(reply.tokens) >= max_new_tokens:
                        del live[request]
                        manager.release(request)
                    else:
                        manager.append({request: token})
        finally:
            for request in live:
                manager.release(request)
        return replies

    @torch.no_grad()
    def forward(
        self,
        manager: KVCacheManager,
        step: Step,
        live: Mapping[int, Reply],
        every_position: bool,
        parents: Sequence[int] = (),
    ) -> dict[int, Tensor]:
        """Run a step. Return each request's logits: for every position, or for its last alone."""
        batch = Batch(manager, step, parents)
        tokens: list[int] = []
        for request, span in step.granted.items():
            tokens += [*live[request].prompt, *live[request].tokens][span.start : span.stop]
        wanted = [range(p.start if every_position else p.stop - 1, p.stop) for p in batch.parts]
        device = self.model.device
        logits = self.model(
            input_ids=torch.tensor([tokens], device=device),
            position_ids=torch.cat(batch.positions)[None].to(device),
            logits_to_keep=torch.tensor([row for rows in wanted for row in rows], device=device),
            use_cache=False,
            batch=batch,
        ).logits[0]
        return dict(zip(step.granted, logits.split([len(rows) for rows in wanted]), strict=True))

    def _adopt(self, index: int) -> Layer:
        """Describe one of the model's layers to kvref, and wrap it if it is a delta net."""
        config = self.model.config
        block = self.model.model.layers[index]
        if getattr(config, "layer_types", None):
            name = config.layer_types[index]
        elif getattr(config, "sliding_window", None):
            name = "sliding_attention"
        else:
            name = "full_attention"
        if name == "linear_attention" and hasattr(block, "linear_attn"):
            block.linear_attn = PagedDeltaNet(block.linear_attn, config)
            return Layer(Recurrent(), heads=1, head_dim=sum(block.linear_attn.sizes), planes=1)
        if name not in ("full_attention", "sliding_attention"):
            raise ValueError(f"layer {index} is of type {name!r}, which this runner cannot serve")
        kind = FullAttention() if name == "full_attention" else SlidingWindow(config.sliding_window)
        return Layer(kind, config.num_key_value_heads, block.self_attn.head_dim)
