"""Backends, which execute a lane's program. They determine only data layout and scheduling."""
