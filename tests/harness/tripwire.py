"""Shows whether a port unpickles what it is sent."""

import os
import struct

from distributed.protocol import dumps
from distributed.protocol.serialize import ToPickle
from distributed.protocol.utils import pack_frames


class Tripwire:
    """A Dask message, as bytes, that makes a folder when it is unpickled."""

    def __init__(self, path):
        self.path = path
        frames = pack_frames(dumps({"x": ToPickle(self)}))
        self.message = struct.pack("Q", len(frames)) + frames

    def __reduce__(self):
        return os.makedirs, (str(self.path), 0o700, True)
