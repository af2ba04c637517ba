"""Tells the addresses that only this machine can reach from all others."""

import ipaddress


def is_loopback(host: str) -> bool:
    """Return whether a host is a loopback address or `localhost`. No other name is looked up."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
