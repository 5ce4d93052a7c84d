"""Scenario files: operations in JSON, which `kvconform replay` runs."""
