"""Seeded damage to valid input, which reaches deeper into a parser than random bytes do."""

import random


def mutations(samples, count, seed):
    rng = random.Random(seed)
    for _ in range(count):
        data = bytearray(rng.choice(samples))
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data) + 1)
            match rng.randrange(5):
                case 0:
                    data[at : at + 1] = rng.randbytes(1)
                case 1:
                    data[at:at] = rng.randbytes(rng.randint(1, 9))
                case 2:
                    del data[at : at + rng.randint(1, 9)]
                case 3:
                    other = rng.choice(samples)
                    data[at:] = other[rng.randrange(len(other)) :]
                case 4:
                    del data[at:]
        yield bytes(data)
