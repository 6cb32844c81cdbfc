"""Participants agree through torch's store, on the launcher's one port. Rank 0 decides."""
