"""Runs the selected cases in pytest-xdist workers, and reaches a verdict.

    launcher --starts--> pytest --starts--> workers, which alone import the adapter
        ^                   |                  |
        +---- journal <-----+------------------+

The launcher believes only the journal. It holds the results in it against the selection, so
nothing that an adapter or pytest does, an exit status least of all, can stand for a pass.
"""
