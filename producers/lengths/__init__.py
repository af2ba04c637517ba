"""The limit on a prompt's length. A longer prompt is left out or refused, and is never cut."""
