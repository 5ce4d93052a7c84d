"""`--impl=process`: a manager in any language, over its standard input and output."""

from kvconform.process.client import Implementation

kvconform_implementation = Implementation()
