"""A conformance suite for LLM KV-cache managers."""
