"""The built-in ops: one module each, with its arguments, validation and dense reference."""
