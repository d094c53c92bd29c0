"""The conformance cases of the built-in ops, one module each."""
