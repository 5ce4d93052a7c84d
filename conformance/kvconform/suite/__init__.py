"""The suite as pytest tests: one module for each chapter of the spec, and their plugin.

    pytest --pyargs kvconform.suite --kv-impl=mypkg -n auto

An `Executor` runs the cases, in each xdist worker or else in pytest's own process. It tells the
`Controller` of each result. The controller holds those against the selection, so nothing that an
adapter does, an exit status least of all, can stand for a pass.
"""
