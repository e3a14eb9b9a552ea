def assert_identical(trainer):
    """Reads each member's weights, buffers and optimizer state from its own server."""
    trainer._settle()
    first, *others = (
        [own.tobytes() for own in member.session.fetch(*(replica.remote for replica in member.replicas()))]
        for member in trainer._members
    )
    assert first and others and all(own == first for own in others)
