"""TokenSpeed's configuration for a setup, and the layout that it results in."""

from typing import Any

from tokenspeed_scheduler import AttnKind, CacheGroupConfig, SchedulerConfig

from kvconform.adapters import is_caching, layers_by_kind
from kvconform.protocol import Group, Layer, Layout, Pool, Setup, Traits

DEVICE, HOST, SNAPSHOTS = range(3)
"""The pools' indices. All groups share each pool, and its page 0 is the null page."""

_KINDS = {
    "full": AttnKind.Full,
    "compressed": AttnKind.Full,
    "window": AttnKind.SlidingWindow,
    "recurrent": AttnKind.State,
}


def layer_groups(setup: Setup) -> dict[Layer, list[int]]:
    kinds = (Layer(layer.kind, layer.window, ratio=layer.ratio) for layer in setup.layers)
    return layers_by_kind(kinds)


def scheduler_config(setup: Setup) -> Any:
    settings, layers = setup.llm_args["kv_cache_config"], layer_groups(setup)
    host_blocks = (settings.get("host_cache_size") or 0) // setup.block_bytes
    config = SchedulerConfig()
    config.prefix_granularity = setup.tokens_per_block
    config.num_device_pages = 1 + setup.blocks * len(layers)
    config.num_host_pages = 1 + host_blocks * len(layers)
    # A retracted request is swapped out to this pool, or aborted if it does not fit. With half of
    # the device's pages, the cases reach both.
    config.num_snapshot_pages = 2 + config.num_device_pages // 2
    config.max_retracted_requests = setup.blocks
    config.cache_groups = [
        CacheGroupConfig(
            group_id=str(index),
            block_granularity=0 if layer.kind == "recurrent" else setup.tokens_per_block,
            total_pages=config.num_device_pages,
            attn_kind=_KINDS[layer.kind],
            sliding_window_tokens=layer.window or None,
        )
        for index, layer in enumerate(layers)
    ]
    config.decode_input_tokens = 1 + setup.max_drafts
    config.overlap_schedule_depth = 1
    config.enable_mixed_prefill_decode = True
    # The budget is fixed, and idle requests use it too. This is the least that starves no request,
    # as each has a page in each group. A larger one would chunk fewer prompts.
    config.max_batch_size = setup.blocks + 1
    config.max_scheduled_tokens = config.max_batch_size * config.decode_input_tokens
    config.disable_prefix_cache = not is_caching(setup)
    config.enable_kv_cache_events = bool(settings.get("event_buffer_max_size"))
    return config


def layout(setup: Setup, config: Any) -> Layout:
    size = setup.tokens_per_block
    pools = [
        Pool(config.num_device_pages - 1, size, reserved=1),
        Pool(config.num_host_pages - 1, size, reserved=1, tier="host"),
        # The snapshot pool caches nothing, so its pages must not count as room for prefixes.
        Pool(0, size, reserved=config.num_snapshot_pages, tier="host"),
    ]
    traits = Traits(
        publishes="next_step",
        reuses_generated=True,
        hit_granularity=size,
        retention="unspecified",
        keeps_preempted=False,
        # TokenSpeed reserves for a copy of a prompt's last page, and for two decode steps.
        spare_pages=(size > 1) + -(-2 * config.decode_input_tokens // size),
        clears_states=True,
    )
    return Layout(size, pools, list(map(Group, layer_groups(setup).values())), traits)
