"""The oracle: what the spec says that a manager may and must have cached.

`commits` says when tokens become reusable, and `entry` enters their pages in the `ledger`. Pages
leave it again by the rules in `listing`, `usage` and `conversations`. `lookup` turns the ledger
into bounds on a hit. `cache` follows the requests and joins these together.

It shares no code with the reference manager.
"""
