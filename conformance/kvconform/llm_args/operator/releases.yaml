# Which KV-cache keys each release of TensorRT-LLM takes.
format: 1

finals: ["1.0.0", "1.1.0", "1.2.0", "1.2.1", "1.3.0"]
last_candidates: [1.1.0rc5, 1.2.0rc8, 1.3.0rc29, 1.4.0rc6]

# The releases that were read, and the pages of https://nvidia.github.io/TensorRT-LLM/RELEASE/
# that are the source of every bound at that release. No release was run.
sources:
  "1.0.0": [_modules/tensorrt_llm/llmapi/llm_args.html]
  "1.1.0": [_modules/tensorrt_llm/llmapi/llm_args.html]
  "1.2.0": [_modules/tensorrt_llm/llmapi/llm_args.html]
  "1.2.1": [_modules/tensorrt_llm/llmapi/llm_args.html]
  1.3.0rc11: [_modules/tensorrt_llm/llmapi/llm_args.html]
  1.3.0rc12: [_modules/tensorrt_llm/llmapi/llm_args.html]
  # This table is older than upstream's test against drift (#16013), so it proves no absence.
  1.3.0rc20: [developer-guide/telemetry.html]
  1.3.0rc23: [developer-guide/telemetry.html]
  1.3.0rc24: [developer-guide/telemetry.html]
  1.3.0rc26: [examples/llm_lmcache_connector.html]
  1.3.0rc27:
    - llm-api/reference/KvCacheConfig.html
    - llm-api/reference/BlockReuseConfig.html
    - llm-api/reference/MambaStateConfig.html
  "1.3.0":
    - llm-api/reference/KvCacheConfig.html
    - llm-api/reference/BlockReuseConfig.html
    - llm-api/reference/MambaStateConfig.html
  1.4.0rc1: [llm-api/reference/BlockReuseConfig.html]
  1.4.0rc2: [llm-api/reference/KvCacheConfig.html]
  1.4.0rc4:
    - llm-api/reference/KvCacheConfig.html
    - llm-api/reference/BlockReuseConfig.html
    - llm-api/reference/MambaStateConfig.html
  1.4.0rc6: [llm-api/reference/BlockReuseConfig.html, llm-api/reference/MambaStateConfig.html]

# The releases for which those pages list every key of a section. Any other release may have a key
# that is not in this file.
complete:
  kv_cache_config:
    ["1.0.0", "1.1.0", "1.2.0", "1.2.1", 1.3.0rc11, 1.3.0rc12, 1.3.0rc27, "1.3.0",
     1.4.0rc2, 1.4.0rc4]
  kv_cache_config.block_reuse_config: [1.3.0rc27, "1.3.0", 1.4.0rc1, 1.4.0rc4, 1.4.0rc6]
  kv_cache_config.mamba_state_config: [1.3.0rc27, "1.3.0", 1.4.0rc4, 1.4.0rc6]

# A key was seen in `first` and `last`, and seen to be absent from `before` and `after`. It is
# inferred to be in every release from `first` to `last`, and in none beyond `before` and `after`.
# For a release between `before` and `first`, or between `last` and `after`, it is not known.
# `inferred` says why a bound is believed that the source does not show.
# `key=value` stands for one value. A key that is not listed goes with its section.
# Keys are those of kv_cache_config, unless `prefix` says otherwise.
spans:
  - {prefix: "", first: "1.0.0", keys: [kv_cache_config]}
  - first: "1.0.0"
    keys:
      - copy_on_partial_reuse
      - cross_kv_cache_fraction
      - dtype
      - enable_block_reuse
      - enable_partial_reuse
      - event_buffer_max_size
      - free_gpu_memory_fraction
      - host_cache_size
      - max_attention_window
      - max_tokens
      - secondary_offload_min_priority
      - sink_token_length
      - use_uvm
  - {first: "1.0.0", last: "1.2.1", after: 1.3.0rc11, keys: [onboard_blocks]}  # by #12449
  - first: "1.0.0"
    last: "1.1.0"
    after: "1.2.0"
    keys: [free_gpu_memory_fraction=null]
  - before: "1.0.0"
    first: "1.1.0"
    keys:
      - attention_dp_events_gather_period_ms
      - mamba_ssm_cache_dtype
      - max_gpu_total_bytes
      - tokens_per_block
  - before: "1.2.1"
    first: 1.3.0rc11
    keys:
      - mamba_ssm_philox_rounds
      - mamba_ssm_stochastic_rounding
      - max_util_for_resume
      - use_kv_cache_manager_v2
  - {before: 1.3.0rc11, first: 1.3.0rc12, keys: [iteration_stats_interval]}
  - {before: 1.3.0rc12, first: 1.3.0rc20, keys: [mamba_state_cache_interval]}
  - before: 1.3.0rc12
    first: 1.3.0rc23
    keys:
      - avg_seq_len
      - disk_cache_size
      - disk_prefetch_num_reqs
      - enable_kv_pool_rebalance
      - enable_swa_scratch_reuse
      - kv_cache_event_hash_algo
      - pool_ratio
      - use_kv_cache_manager_v2=auto
  - before: 1.3.0rc12
    first: 1.3.0rc23
    inferred: The table omits free strings, but has disk_cache_size, which needs this. Seen in rc27.
    keys: [disk_cache_path]
  - before: 1.3.0rc12
    first: 1.3.0rc23
    last: 1.3.0rc23
    after: 1.3.0rc24
    keys: [block_reuse_policy]
  - before: 1.3.0rc23
    first: 1.3.0rc24
    keys:
      - block_reuse_config
      - block_reuse_config.max_num_turns
      - block_reuse_config.policy
      - fp8_context_mla_kv_len_cap
      - mamba_state_config
      - mamba_state_config.periodic_snapshot_interval
  - before: 1.3.0rc23
    first: 1.3.0rc24
    inferred: The table omits these lists, so they go with their section. Seen in 1.3.0.
    keys:
      - mamba_state_config.additional_snapshot_offsets_from_end
      - mamba_state_config.additional_snapshot_offsets_from_start
  - before: 1.3.0rc23
    first: 1.3.0rc24
    inferred: The key was a plain integer until it became an alias.
    keys: [mamba_state_cache_interval=null]
  - before: 1.3.0rc24
    first: 1.3.0rc27
    keys: [kv_events_config, mamba_state_config.enable_branch_snapshot]
  - before: 1.3.0rc11
    first: "1.3.0"
    inferred: 1.3.0 has a validator that is named after this type.
    keys: [dtype=fp8_ds_mla]
  - {before: "1.3.0", first: 1.4.0rc1, keys: [block_reuse_config.swa_endpoint_rewind_tokens]}
  - before: "1.3.0"
    first: 1.4.0rc2
    keys: [cold_tier_offload_min_priority, mixed_precision_first_n, mixed_precision_last_n]
  - before: "1.3.0"
    first: 1.4.0rc4
    inferred: 1.3.0 lacks mixed_precision_first_n, which these types use.
    keys: [dtype=mixed_nvfp4_bfloat16, dtype=mixed_nvfp4_float16, dtype=mixed_nvfp4_fp8]
  - {before: "1.3.0", first: 1.4.0rc4, keys: [kv_pool_rebalance_config]}
  - {before: 1.4.0rc1, first: 1.4.0rc4, keys: [block_reuse_config.enable_branch_snapshot]}
  - before: 1.4.0rc2
    first: 1.4.0rc4
    keys:
      - disk_io_threads
      - disk_keep_copy_after_restore
      - disk_protected_copy_fraction
      - disk_write_through
      - host_cache_bind_to_gpu_numa_node
  - before: 1.4.0rc4
    first: 1.4.0rc6
    keys: [block_reuse_config.drop_extended_turns, mamba_state_config.cold_tier_states_per_request]
  - before: 1.4.0rc4
    inferred: Seen in no release, but in llm_args.py of NVIDIA/TensorRT-LLM at 9a26fd47c2.
    keys:
      - defer_context_only_release
      - defer_generation_only_release
      - deferred_release_thread
      - remote_cache_config
  - before: 1.4.0rc2
    inferred: Seen in no release, but in llm_args.py at 9a26fd47c2.
    keys: [mixed_precision_reuse]
  - before: "1.3.0"
    inferred: Seen in no release, but in docs/source/features/kv-cache-connector.md at 064b081150.
    keys: [enable_disagg_completion_reservation]

  - prefix: ""
    before: "1.0.0"
    first: "1.1.0"
    inferred: >-
      Connectors were still in review (#6488) after 1.0 had branched. The examples of 1.1.0rc2.post1
      have one.
    keys:
      - kv_connector_config
      - kv_connector_config.connector_module
      - kv_connector_config.connector_scheduler_class
      - kv_connector_config.connector_worker_class
  - prefix: kv_connector_config.
    before: "1.2.1"
    first: 1.3.0rc26
    inferred: >-
      Presets were merged (#12626) after 1.2 had branched. server_url serves the lmcache-mp preset,
      and goes with them.
    keys: [connector, server_url]
  - prefix: kv_connector_config.
    before: "1.2.1"
    inferred: Seen in no release, but in llm_args.py at 9a26fd47c2. They are newer than presets.
    keys: [connector=mooncake-store, control_grace_sec, mooncake_store, transfer_timeout_sec]

# The first release in which a key was seen to be deprecated, or to have a successor.
deprecated:
  kv_cache_config.mamba_state_cache_interval: 1.3.0rc24
  kv_cache_config.mamba_state_config.enable_branch_snapshot: 1.4.0rc4
  kv_cache_config.secondary_offload_min_priority: 1.4.0rc2
  kv_cache_config.sink_token_length: "1.3.0"
  # For the value false. llm_args.py at 9a26fd47c2 dates it to 1.4, and names no candidate.
  kv_cache_config.use_kv_cache_manager_v2: 1.4.0rc0
