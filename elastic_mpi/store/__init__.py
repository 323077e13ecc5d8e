"""What a pool keeps on disk: the journal and kept results."""
