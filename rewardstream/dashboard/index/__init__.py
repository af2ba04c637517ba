"""The index of a run: Parquet files in the user's cache, which DuckDB queries.

An index file never changes, and its name is a digest of the run's files that it was made from. So the index needs no
repair after a resume, a rewind or a crash, and several dashboards can share it.
"""
