"""From facts, logs and exits to findings, and to the remedies that they point to."""
