"""Making a call that may never return, while doing something else."""

import threading
from concurrent.futures import Future


def in_background(function):
    """Its future. An executor's thread would keep the process from ending if the call hung."""
    future = Future()

    def call():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return future
