"""The configuration surface: its golden files, and tools for operators."""
