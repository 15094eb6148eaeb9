"""A2A agents from elsewhere, as members of the mesh."""
