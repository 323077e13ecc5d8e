"""Every subclass, plugin and private attribute of Dask that the pool touches."""
