"""Deals the selected cases out to worker processes, and reaches a verdict.

Only workers import the adapter. The launcher holds their results against the selection, so nothing
that an adapter does, an exit status least of all, can stand for a pass.
"""
