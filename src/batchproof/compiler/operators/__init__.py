"""The exact form of each operator, by family. Each module ends in its table of `RULES`."""
