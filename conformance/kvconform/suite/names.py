"""The names under which the suite's plugins find each other."""

WORKER_INPUT = "kvconform"
"""The key of an xdist worker's `workerinput` under which the controller passes its assignment."""
EXECUTOR = "kvconform-executor"
"""The name of the plugin that runs the cases in this process."""
RUN_FOLDER = "KVCONFORM_RUN_FOLDER"
"""Set by `kvconform run`, whose workers start elsewhere, to the folder in which it was called."""
