"""A slow and obvious model of the spec. It shares no code with the reference manager."""
