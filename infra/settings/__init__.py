"""The config: its keys, and how a file, environment variables and arguments combine.

`schema/` declares the keys, `load.py` reads them, and `config.py` has the result that the roles use.
"""
