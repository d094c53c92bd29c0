"""The records and rules that every other layer shares. Imports nothing else of the package."""
