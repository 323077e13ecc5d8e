"""A real Jupyter kernel, in the test's folder."""

import sys

from harness.waiting import TIMEOUT


class Kernel:
    def __init__(self, processes):
        from jupyter_client import BlockingKernelClient, write_connection_file

        folder = processes.folder
        file, _ = write_connection_file(str(folder / "kernel.json"), ip="127.0.0.1", key=b"test")
        argv = [sys.executable, "-m", "ipykernel_launcher", "-f", file]
        self.process = processes.start("kernel", argv, {"IPYTHONDIR": str(folder / "ipython")})
        self.client = BlockingKernelClient(connection_file=file)
        self.client.load_connection_file()
        self.client.start_channels()
        self.client.wait_for_ready(TIMEOUT)

    def run(self, cell):
        """Return what the cell has printed."""
        messages = []
        reply = self.client.execute_interactive(cell, timeout=TIMEOUT, output_hook=messages.append)
        assert reply["content"]["status"] == "ok", reply["content"]
        contents = [message["content"] for message in messages]
        return "".join(each["text"] for each in contents if each.get("name") == "stdout")
