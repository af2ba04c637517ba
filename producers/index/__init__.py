"""The index of each source of data, which lets the producer start quickly and keep no rows in memory."""
