"""The program of the command sweep. It draws samples, sorts them and writes them to a file."""

import array
import random
import sys

from benchmarks import notes

SAMPLES = 50_000  # 400 kB
OUTPUT = "samples"


def samples(number):
    generator = random.Random(number)
    return array.array("d", sorted(generator.gauss() for _ in range(SAMPLES))).tobytes()


def main(seconds, path, number, folder):
    with notes.slow(number, float(seconds), path), open(f"{folder}/{OUTPUT}", "wb") as file:
        file.write(samples(int(number)))


if __name__ == "__main__":
    main(*sys.argv[1:])
