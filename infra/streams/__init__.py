"""The protocol on Redis. docs/protocol.md describes it as a whole."""
