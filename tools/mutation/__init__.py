"""Mutates the reference, and counts the mutants that the conformance suite fails."""
