"""What the spec says that a manager may and must have cached. It shares no code with kvref."""
