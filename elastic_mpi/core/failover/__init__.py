"""The rules for replacing a coordinator without losing the pool's work.

`standby` says when a standby takes over, and which standby a coordinator prefers. `handover`
defines the records that a coordinator leaves for its successor. The successor waits for the old
sections and clients for as long as `rejoin_window` says. Each client keeps its graphs in
`submissions`, so that it can send them again.
"""
