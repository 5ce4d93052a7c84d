"""The simulated serving engine, and the checks that it makes in every case."""
