"""The built-in adapters. No other part of the suite imports a backend."""
