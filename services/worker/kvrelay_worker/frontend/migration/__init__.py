"""Going on with a request that another decode worker began, with its KV or without."""
