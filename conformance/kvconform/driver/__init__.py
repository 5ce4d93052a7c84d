"""Calls one manager, validates its answers, runs the forward pass, and emits events."""
