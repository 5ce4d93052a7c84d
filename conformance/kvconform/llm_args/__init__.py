"""The manifest and schemas of `llm_args`, and the commands that check and migrate config files."""
