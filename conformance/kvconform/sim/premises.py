"""What a story's expectation may rest on, and a condition may take away."""

from enum import Enum


class Premise(Enum):
    NO_EVICTION = "Nothing that was committed can have been evicted."
    COMPUTED_ONCE = "Only the story's own request computes each prompt, and it is not preempted."
    NO_CONNECTOR = "No KV is loaded or saved."
    FULL_ATTENTION = "Every layer reads all earlier positions."
    WINDOW = "Some layer has a window, and none has a recurrent state."
    STATE = "Some layer has a recurrent state."
