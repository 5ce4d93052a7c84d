"""Checks the arguments that a manager is made from, and warns of settings that have no effect."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from kvref.config import LlmArgs, parse
from kvref.config.section import Section
from kvref.errors import InvalidSetupError
from kvref.layers import Layer
from kvref.notices import Notice
from kvref.sizing import ELEMENT_BYTES, lower_tiers

_CACHE_FIELDS = """
    block_reuse_config cold_tier_offload_min_priority copy_on_partial_reuse disk_cache_path
    disk_cache_size disk_keep_copy_after_restore disk_protected_copy_fraction disk_write_through
    dtype enable_block_reuse enable_partial_reuse event_buffer_max_size free_gpu_memory_fraction
    host_cache_size mamba_state_cache_interval max_gpu_total_bytes max_tokens pool_ratio
    secondary_offload_min_priority tokens_per_block
    mamba_state_config.additional_snapshot_offsets_from_end
    mamba_state_config.additional_snapshot_offsets_from_start
    mamba_state_config.enable_branch_snapshot mamba_state_config.periodic_snapshot_interval
"""
_ACTED_ON: tuple[str, ...] = ("kv_connector_config.", "max_seq_len.")
_ACTED_ON += tuple(f"kv_cache_config.{path}." for path in _CACHE_FIELDS.split())
"""The paths of the settings that kvref uses. The final dots make a prefix match whole names."""
# The warnings on these fields are about TensorRT-LLM's kernels, and are not true of kvref.
_UPSTREAM_LIMITS = {("kv_cache_config", "dtype"), ("kv_cache_config", "tokens_per_block")}
# The fields of `kv_cache_config` in which tensor-parallel ranks may differ.
_OWN_TO_A_RANK = {
    "disk_cache_path",
    "disk_cache_size",
    "disk_io_threads",
    "event_buffer_max_size",
    "free_gpu_memory_fraction",
    "host_cache_bind_to_gpu_numa_node",
    "host_cache_size",
    "max_gpu_total_bytes",
    "max_tokens",
}


def checked_layers(layers: Iterable[Layer]) -> tuple[Layer, ...]:
    given = tuple(layers) if isinstance(layers, Iterable) else ()
    if not given or not all(isinstance(layer, Layer) for layer in given):
        raise InvalidSetupError(f"a manager needs at least one layer, each a Layer: {layers!r}")
    if not any(layer.kind.is_cached for layer in given):
        raise InvalidSetupError("a model needs some layer that is not an UncachedWindow")
    return given


def checked_model(model: object) -> str | None:
    if model is None:
        return None
    if not isinstance(model, str):
        raise InvalidSetupError(f"model must be a string that names the weights, not {model!r}")
    # Unlike `str(model)`, this ignores the `__str__` of a subclass, such as an enum.
    return str.__str__(model)


def common_to_ranks(llm_args: LlmArgs, layers: Sequence[Layer]) -> dict[str, object]:
    """Return the settings that decide hits, and so must be equal on all ranks, by their names.

    Pool sizes are left out, because all ranks take the smallest.
    """
    config = llm_args.kv_cache_config
    common: dict[str, object] = {}
    for name, value in config.model_dump(exclude=_OWN_TO_A_RANK).items():
        common[f"kv_cache_config.{name}"] = value
    common["max_seq_len"] = llm_args.max_seq_len
    common["the list of lower tiers"] = list(lower_tiers(config))
    common["the list of layer kinds"] = [(layer.kind, layer.is_draft) for layer in layers]
    common["the list of the layers' block sizes"] = [
        layer.tokens_per_block or config.tokens_per_block for layer in layers
    ]
    return common


def read_settings(
    llm_args: LlmArgs | Mapping[str, Any], layers: Sequence[Layer], notify: Callable[[Notice], None]
) -> LlmArgs:
    """Return the settings, parsed if they came as a mapping, and pass each warning to `notify`."""
    messages = []
    if not isinstance(llm_args, LlmArgs):
        try:
            llm_args, problems = parse(llm_args)
        except ValueError as error:
            raise InvalidSetupError(str(error)) from None
        messages += [str(problem) for problem in problems if problem.path not in _UPSTREAM_LIMITS]
    dtype = llm_args.kv_cache_config.dtype
    if dtype not in ELEMENT_BYTES:
        raise InvalidSetupError(
            f"kv_cache_config.dtype: {dtype} is a valid setting, but kvref cannot store it. "
            f"Write one of {', '.join(ELEMENT_BYTES)}."
        )
    ignored = sorted(path for path in _given(llm_args) if not f"{path}.".startswith(_ACTED_ON))
    if ignored:
        messages.append(f"kvref does not act on {', '.join(ignored)}")
    messages += _snapshot_warnings(llm_args, layers)
    for message in messages:
        notify(Notice("config", message))
    return llm_args


def _given(section: Section) -> Iterator[str]:
    """Yield the dotted path of each setting that the user gave, in this section or below it."""
    for name in section.model_fields_set:
        value = getattr(section, name)
        if isinstance(value, Section):
            yield from _given(value)
        else:
            yield ".".join((*section.location, name))


def _snapshot_warnings(llm_args: LlmArgs, layers: Sequence[Layer]) -> Iterator[str]:
    """Warn if a recurrent model has no snapshot points, or if another model has some."""
    config = llm_args.kv_cache_config
    has_points = config.mamba_state_config.has_points
    has_state = any(layer.kind.is_recurrent for layer in layers)
    if has_state and config.enable_block_reuse and not has_points:
        yield (
            "nothing will be reused: the model has recurrent layers and no snapshot points. Set "
            "some in kv_cache_config.mamba_state_config, such as "
            "additional_snapshot_offsets_from_end: [0], or set enable_block_reuse to false."
        )
    if has_points and not has_state:
        yield "kv_cache_config.mamba_state_config has no effect: the model has no recurrent layer"
