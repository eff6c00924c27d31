"""A client's request on a decode worker: its response, its stages and its usage."""
