- id: kvconform-config-check
  name: check KV-cache settings
  description: Finds each kv_cache_config in YAML or JSON files and reports its problems.
  # A commit is seldom made on the machine that has the cache's disk.
  entry: kvconform config check --skip-host-checks --skip-unrelated
  language: python
  types: [yaml]
