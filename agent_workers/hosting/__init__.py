"""How an agent worker runs users' code: within a time-out, and blocking code on threads of its own."""
