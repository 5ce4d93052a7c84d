"""A running server as the subject. It serves the canary, and is tested through its OpenAI API."""
