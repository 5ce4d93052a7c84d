"""What a manager owes to a KV connector."""

from kvconform.spec.clause import Chapter, Clause

CONNECTORS = Chapter(
    "Connectors",
    "A connector moves KV to and from a store outside the manager. The suite brings its own. It "
    "loads into the pages that it was told about, so a wrong table shows as wrong contents.",
    (
        Clause(
            "CONN-1",
            "MUST",
            "connector",
            "A connector that matches nothing changes nothing: each step has the same block "
            "counts and hits as without one. After an external match too, the table grows at "
            "every block boundary.",
            "Attaching a connector switches engines to code paths that few tests reach.",
        ),
        Clause(
            "CONN-2",
            "MUST",
            "connector",
            "The connector is asked about each request, with the local hit. The tokens that it "
            "offers are not computed again, except the prompt's last.",
            "A manager that ignores its connector obeys every other clause.",
        ),
        Clause(
            "CONN-3",
            "MUST",
            "connector",
            "The connector's picture of each table, built from what it has been told, names the "
            "pages that the request uses.",
            "A connector saves and loads by that picture.",
        ),
        Clause(
            "CONN-4",
            "MUST",
            "connector",
            "The connector is told the block size that the manager uses.",
            "Otherwise it waits for blocks that never come, or writes across them.",
        ),
    ),
)
