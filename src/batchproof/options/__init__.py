"""The options of `train` and `export`, each declared once for the command and for Python.

They are kept apart from the work, so that `--help` need not import it.
"""
