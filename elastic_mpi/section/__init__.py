"""In a rank: meeting the other ranks, joining the pool, and supervising one worker."""
