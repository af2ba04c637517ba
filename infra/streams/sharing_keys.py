from infra.streams.keys import Keys as SharingKeys

__all__ = ["SharingKeys"]
