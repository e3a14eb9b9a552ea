"""The life of a session: open under a lease (`leases`), then parked on disk (`parking`, `state`, `default_state`)."""
