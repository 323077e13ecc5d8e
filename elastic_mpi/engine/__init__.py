"""Every subclass, plugin and private name of Dask that the pool touches.

Each folder is for one process. The modules beside them are what those share.
"""
