"""One call of ncclauto on every participant: meet, survey, search, and agree on a report."""
