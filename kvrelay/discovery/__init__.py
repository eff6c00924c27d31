"""How a service finds the fleet: reaching the registry, joining it, and watching it."""
