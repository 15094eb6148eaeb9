"""The mesh's agents, open to A2A clients."""
