"""`kvconform config check` and `migrate`: tools for the YAML that operators deploy."""
