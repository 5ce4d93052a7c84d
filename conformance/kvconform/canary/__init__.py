"""The canary: a constructed model whose reply is a checksum of its own KV cache.

`vocabulary`, `tables` and `families` define its function. `checksum` computes that in integers,
and `weights` builds a transformer that computes it too. docs/canary.md explains both.
"""
