"""One trial on one participant: start workers, hold their deadlines, kill them, collect.

A participant runs `runner`. That talks to a `helper` process, which forks one `worker` per rank.
The helper's side imports as little as it can, because every worker is a copy of it.
"""
